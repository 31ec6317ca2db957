"""The files of a user's folder, and the splits and classes that its subfolders put them in."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...errors import InputError
from ..files import find_clouds, is_result
from ..labels import folded

SPLIT_FOLDERS = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
ALSO_CLASSES = ("train", "training", "valid")  # beside car/ and bus/, or beside invalid/
LISTS = (".txt", ".csv", ".tsv")  # Beside a data set's folders, these are lists of its files or classes.
TABLES = ("per_class.csv", "confusion.csv", "corruptions.csv", "study.csv")  # that our commands write


def seeded_order(names: Iterable[str], seed: int) -> list[str]:
    """A shuffle that does not depend on the names' order, and keeps that of the others when one is added."""
    return sorted(names, key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())


def count_of(fraction: float, total: int) -> int:
    """About `fraction` of `total`: at least one, and never all."""
    return min(max(1, round(fraction * total)) if fraction else 0, total - 1)


def seeded_fraction(names: Iterable[str], fraction: float, seed: int) -> list[str]:
    ranked = seeded_order(names, seed)
    return ranked[: count_of(fraction, len(ranked))]


@dataclass(frozen=True)
class Entry:
    name: str  # the path below the data folder
    split: str | None  # by the folders that it lies in
    group: str | None  # the first of its other folders, which for a classifier is its class

    @property
    def stem(self) -> str:
        """The same for one cloud in two formats."""
        return str(PurePosixPath(self.name).with_suffix(""))


class Listing:
    """A data folder's files. Split folders may lie above or below the others: `train/chair/` or `chair/train/`.

    Args:
        by_class: whether folders name the classes.
        classes: the names of those, where they are known already.
    """

    def __init__(self, root: Path, by_class: bool, classes: Collection[str] = ()) -> None:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder. Name the data's folder with --data.")
        self.root, self.by_class = root, by_class
        paths = [path for path in find_clouds([root]) if path.name not in TABLES]
        runs = {folder for folder in {path.parent for path in paths} - {root} if (folder / "config.py").is_file()}
        paths = [path for path in paths if path.parent not in runs]
        results = set(filter(is_result, paths))
        if len(results) == len(paths):  # Then their own true labels may be meant.
            results = {path for path in results if path.suffix.lower() in LISTS}
        self.results = sorted(path.relative_to(root).as_posix() for path in results)
        names = [PurePosixPath(path.relative_to(root).as_posix()) for path in paths if path not in results]
        class_folders = self._class_folders(names, classes) if by_class else set()
        entries = [self._entry(name, class_folders) for name in names]
        has_splits = any(entry.split for entry in entries)
        self.entries = []
        for entry in entries:
            if by_class and entry.group is None and entry.split in (None, "train"):
                problem = "lies in no class's folder. Give each class a folder, as in chair/0001.ply"
            elif has_splits and entry.split is None:
                problem = "lies outside the train, val and test folders. Move it into one of them"
            else:
                self.entries.append(entry)
                continue
            if not entry.name.lower().endswith(LISTS) or (entry.group or len(entries) == 1):
                raise InputError(f"{root / entry.name} {problem}.")
        if not self.entries:
            raise InputError(f"{root} has no folders with clouds in them. Give each class one, as in chair/0001.ply.")

    def _class_folders(self, names: list[PurePosixPath], classes: Collection[str]) -> set[str]:
        """The top folders that are classes. One with a split's name is a split if class folders lie in it."""
        inside: dict[str, set[str]] = defaultdict(set)
        for top, *lower in (name.parts[:-1] for name in names if len(name.parts) > 1):
            inside[top].update(folder for folder in lower[:1] if folder.lower() not in SPLIT_FOLDERS)
        named = {top for top in inside if top.lower() in SPLIT_FOLDERS}
        filled = [inside[top] for top in named if inside[top]]
        if filled and (len(filled) > 1 or named == inside.keys() or filled[0] & inside.keys()):
            return inside.keys() - named
        for top in named:
            if top.lower() not in ALSO_CLASSES and folded(top) not in map(folded, classes):
                raise InputError(
                    f"{self.root / top} could be a class or a split. Rename it if it is a class. For a split, give it "
                    "a folder for each class, and put the other classes' folders in train/."
                )
        return set(inside)

    def _entry(self, name: PurePosixPath, class_folders: set[str]) -> Entry:
        folders = list(name.parts[:-1])
        group = folders.pop(0) if folders and folders[0] in class_folders else None
        split = next((folder for folder in folders if folder.lower() in SPLIT_FOLDERS), None)
        if split is not None:
            folders.remove(split)
        return Entry(str(name), split and SPLIT_FOLDERS[split.lower()], group or next(iter(folders), None))

    def within(self, split: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.split == split]

    def select(self, split: str, held_out: Collection[str]) -> list[Entry]:
        """A split's files, for a config of format 1, which lists only those that were `held_out` of training."""
        evaluated, held_out = self.within("val") or self.within("test"), set(held_out)
        if evaluated:
            return self.within(split) or (evaluated if split != "train" else [])
        if missing := held_out - {entry.name for entry in self.entries}:
            raise InputError(f"{self.root} is not the folder that this config was made for: it has no {min(missing)}.")
        return [entry for entry in self.entries if (entry.name in held_out) == (split != "train")]
