"""Labels as people write them, and the classes that they stand for."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from ..errors import InputError
from .files import UNLABELLED, Cloud
from .files.cloud import LABEL_NAMES

Label = int | str
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", "?")  # as R, pandas, SQL and spreadsheets write it


def folded(label: Label) -> Label:
    """The same for all spellings of a name: in any case, with any spaces, and in any of Unicode's forms."""
    if not isinstance(label, str):
        return label
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split())


def distinct(labels: Iterable[Label]) -> list:
    """The sorted labels, with one spelling of each name: in lower case, if it has such."""
    spellings = {folded(label): label for label in sorted(labels)}
    return sorted(unicodedata.normalize("NFC", x).strip() if isinstance(x, str) else x for x in spellings.values())


def is_usual_field(name: str | int | None) -> bool:
    return str(name).lower() in LABEL_NAMES


def read_labels(points: Cloud, field: str | int | None) -> tuple[list[Label], np.ndarray]:
    """The labels that occur, and [N] each point's place among them. One that is missing is `UNLABELLED`.

    Formats name their labels differently, so one usual name stands in for another that the file lacks.
    """
    if is_usual_field(field) and not points.has_field(str(field)):
        field = None
    values, places = np.unique(points.labels(field), return_inverse=True)
    return [_parsed(value) for value in values.tolist()], places


def _parsed(value: Label) -> Label:
    """A column of numbers is read as text if one of its cells says NA."""
    if isinstance(value, str):
        if folded(value) in MISSING or re.fullmatch(r"#[A-Z0/]+[!?]", value):  # or a spreadsheet's error
            return UNLABELLED
        if not (whole := value.strip().removesuffix(".0")).removeprefix("-").isdecimal():
            return value
        value = int(whole)
    return max(value, UNLABELLED)


class LabelMap:
    """From a file's labels to class indices.

    Args:
        labels: each class's number or name in the files.
        ignore: the labels that become -1, as missing ones do.
        merged: pairs of a further number and the one of `labels` that it counts as.
    """

    def __init__(self, labels: Sequence[Label], ignore: Sequence[Label] = (), merged: Sequence[Sequence[int]] = ()):
        self.labels = list(labels)
        self.exact = {_parsed(label): index for index, label in enumerate(labels)}
        self.exact |= {code: self.exact[target] for code, target in merged}
        self.ignored = {UNLABELLED, *(folded(_parsed(label)) for label in ignore)}
        self.folded = {folded(label): index for label, index in self.exact.items()}

    def find(self, label: Label) -> int | None:
        """The class, -1 for a label that is left out, or None for an unknown one."""
        return -1 if folded(label) in self.ignored else self.exact.get(label, self.folded.get(folded(label)))

    def classes(self, points: Cloud, field: str | int | None) -> np.ndarray:
        """[N] int16."""
        labels, places = read_labels(points, field)
        found = [self.find(label) for label in labels]
        if None in found:
            raise InputError(
                f"{points.source}: the model has no label {labels[found.index(None)]!r}, only "
                f"{', '.join(map(str, self.labels))}. To leave its points out, list it in --options folder.ignore."
            )
        return np.array(found, np.int16)[places]
