"""The classes that a folder's labels make."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.files.measured import NOISE_CODES
from ..data.labels import Label, LabelMap, distinct, folded
from ..data.readers.splits import Entry
from ..errors import InputError
from .selection import Selection

MOST_CLASSES = 1000
OTHERS = "others"  # in folder.ignore: every number that folder.names does not name


@dataclass
class Classes:
    names: list[str]
    labels: list[int] = field(default_factory=list)  # each class's number in the files, unless those hold names
    merged: list[list[int]] = field(default_factory=list)  # pairs of a further number and one of `labels`
    ignore: list[Label] = field(default_factory=list)

    @property
    def label_map(self) -> LabelMap:
        return LabelMap(self.labels or self.names, self.ignore, self.merged)


def find_classes(selection: Selection, entries: Sequence[Entry], folder: dict[str, Any]) -> Classes:
    """From the labels of the training files, and the `names`, `codes` and `ignore` of the `folder` section."""
    given, ignore = folder["names"], list(folder["ignore"])
    found: set[Any] = {label for entry in entries for label in selection.labels_of(entry)}
    if any(isinstance(label, str) for label in found):
        if given:
            raise InputError("folder.names cannot apply, since the files' labels are names already.")
        _check_all_are_names(selection, entries)
        classes = Classes(distinct(map(str, found)), ignore=ignore)
    else:
        facts = [selection.facts[entry] for entry in entries]
        unwanted = {0} if all(each.zero_is_unlabelled for each in facts) else set()
        if selection.scenes and any(
            selection.facts[e].is_las and selection.field_of(e) == "classification" for e in entries
        ):
            unwanted |= set(NOISE_CODES)
        dropped = (found if OTHERS in ignore and given else found & unwanted) - given.keys()
        classes = _numbered(sorted(found - dropped), given, folder["codes"])
        classes.ignore = [*ignore, *sorted(dropped)]
    if not 2 <= len(classes.names) <= MOST_CLASSES:
        listed = ", ".join(classes.names[:5]) + (", ..." if len(classes.names) > 5 else "")
        by_class = selection.listing.by_class
        advice = "Give each class a folder" if by_class else "Name the field of labels with --options folder.label=NAME"
        raise InputError(
            f"Training needs 2 to {MOST_CLASSES} classes, but {selection.listing.root} has {len(classes.names)} "
            f"({listed}). {advice}."
        )
    return classes


def _check_all_are_names(selection: Selection, entries: Sequence[Entry]) -> None:
    """A class may be named by a number, beside other names. But a file of numbers alone follows another scheme."""
    kinds = {any(isinstance(label, str) for label in selection.labels_of(entry)): entry for entry in entries}
    if len(kinds) > 1:
        raise InputError(f"The labels of {kinds[True].name} are names, but those of {kinds[False].name} are numbers.")


def _numbered(found: list[int], given: dict[int, str], chosen: dict[str, int]) -> Classes:
    """Numbers with one name are one class. Predictions give it the largest of them, or the `chosen` one."""
    codes = defaultdict(list)
    spelling: dict[Label, str] = {}
    for code, name in sorted(({code: str(code) for code in found} | given).items()):
        codes[folded(name)].append(code)
        spelling.setdefault(folded(name), name)
    written = {name: max(own) for name, own in codes.items() if set(own) & set(found)}
    for name, code in chosen.items():
        if code not in codes.get(folded(name), ()):
            raise InputError(f"folder.codes gives {name!r} the number {code!r}, but folder.names does not.")
        if folded(name) in written:
            written[folded(name)] = code
    order = sorted(written, key=written.__getitem__)
    merged = [[code, written[name]] for name in order for code in codes[name] if code != written[name]]
    return Classes([spelling[name] for name in order], [written[name] for name in order], merged)


def unknown_labels(selection: Selection, entries: Sequence[Entry], classes: Classes) -> list[Label]:
    """The labels in `entries` that are neither a class nor ignored."""
    label_map = classes.label_map
    found = {label for entry in entries for label in selection.labels_of(entry)}
    return sorted((label for label in found if label_map.find(label) is None), key=lambda x: (isinstance(x, str), x))
