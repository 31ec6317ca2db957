"""Which of a user's files are for training, and which for evaluation."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...errors import InputError
from ..files import find_clouds

SPLIT_FOLDERS = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
LISTS = (".txt", ".csv", ".tsv")  # Beside a data set's folders, these are lists of its files or classes.


def seeded_share(names: Iterable[str], fraction: float, seed: int) -> list[str]:
    """About `fraction` of the names, whatever their order: at least one, and never all."""
    ranked = sorted(names, key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())
    count = max(1, round(fraction * len(ranked))) if fraction else 0
    return ranked[: min(count, len(ranked) - 1)]


@dataclass(frozen=True)
class Entry:
    name: str  # the path below the data folder
    split: str | None  # by the folders that it lies in
    group: str | None  # the first of its other folders, which for a classifier is its class

    @staticmethod
    def of(relative: Path) -> "Entry":
        folders = relative.parent.parts
        split = next((SPLIT_FOLDERS[name.lower()] for name in folders if name.lower() in SPLIT_FOLDERS), None)
        group = next((name for name in folders if name.lower() not in SPLIT_FOLDERS), None)
        return Entry(relative.as_posix(), split, group)

    @property
    def shape(self) -> str:
        """The same for one cloud in two formats, which must not end on both sides of a split."""
        return str(PurePosixPath(self.name).with_suffix(""))


class Listing:
    """A data folder's files. Split folders may lie above or below the others: `train/chair/` or `chair/train/`."""

    def __init__(self, root: Path, by_class: bool) -> None:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder. Name the data's folder with --data.")
        self.root, self.by_class = root, by_class
        paths = find_clouds([root])
        runs = {folder for folder in {path.parent for path in paths} - {root} if (folder / "config.py").is_file()}
        entries = [Entry.of(path.relative_to(root)) for path in paths if path.parent not in runs]
        has_splits = any(entry.split for entry in entries)
        self.entries = []
        for entry in entries:
            if by_class and entry.group is None:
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

    def _in(self, split: str | None) -> list[Entry]:
        return [entry for entry in self.entries if entry.split == split]

    @property
    def is_split(self) -> bool:
        """Whether folders say which files are for evaluation."""
        return bool(self._in("val") or self._in("test"))

    def hold_out(self, fraction: float, seed: int) -> list[str]:
        """About `fraction` of the files, or of each class's."""
        if self.is_split:
            return []
        shapes = defaultdict(set)
        for entry in self.entries:
            shapes[entry.group if self.by_class else None].add(entry.shape)
        chosen = {name for names in shapes.values() for name in seeded_share(names, fraction, seed)}
        return [entry.name for entry in self.entries if entry.shape in chosen]

    def select(self, split: str, held_out: Collection[str]) -> list[Entry]:
        """A split's files. A folder that has none of `held_out` is new data, and all of it is for evaluation."""
        if split not in ("train", "val", "test"):
            raise InputError(f"A folder's split is train, val or test, not {split!r}.")
        held_out = set(held_out)
        if split == "train":
            found = self._in("train") if self.is_split else [e for e in self.entries if e.name not in held_out]
            if not found:
                raise InputError(f"{self.root} has files for evaluation, but no train folder.")
            return found
        if self.is_split:
            return self._in(split) or self._in("val") or self._in("test")
        if not held_out:
            raise InputError(f"No file of {self.root} was held out of training. Put those to score in a test folder.")
        return [entry for entry in self.entries if entry.name in held_out] or self.entries
