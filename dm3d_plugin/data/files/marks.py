"""The mark on the files that predictions are written to. It names the predicted fields, which are never truth."""

import re
from collections.abc import Iterable

PREFIX = "dm3d predicted:"


def mark(fields: Iterable[str]) -> str:
    """The text of a PLY or PCD comment, or of a LAS record."""
    return " ".join([PREFIX, *sorted(fields)])


def marked_fields(header: bytes) -> frozenset[str]:
    return frozenset(b" ".join(re.findall(PREFIX.encode() + rb"([\w ]*)", header)).decode().split())
