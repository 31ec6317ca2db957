"""Rows of numbers in text, for every format that has them. NumPy parses them a block at a time."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from dm3d_plugin.data.files.checks import check_complete
from dm3d_plugin.errors import InputError

Line = tuple[int, str]  # its number in the file, and its text
BLOCK_LINES = 20_000
# No value, as spreadsheets, R, databases and Microsoft's C library print it.
MISSING = re.compile(r"|na|#?n/a|null|none|-?nan\(\w*\)|-?1\.#(qnan|ind|inf)\d*", re.IGNORECASE)


@contextmanager
def open_lines(path: Path, comments: bool = False) -> Iterator[Iterator[Line]]:
    """The lines that are not blank. What follows a `#` is dropped, unless `comments` is set."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4))
        with io.TextIOWrapper(raw, encoding, errors="replace") as stream:
            if "\0" in stream.read(4096):
                raise InputError("it holds binary data where text is expected")
            stream.seek(0)
            texts: Iterable[str] = stream
            if not comments:
                texts = (text if "#" not in text else re.split(r"(?<!1\.)#", text)[0] for text in stream)
            yield ((number, text) for number, text in enumerate(texts, 1) if text and not text.isspace())
    _check_last_number(path)


def blocks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    lines = iter(lines)
    while block := list(islice(lines, BLOCK_LINES)):
        yield block


def declared_blocks(lines: Iterator[Line], count: int, what: str) -> Iterator[list[Line]]:
    """The next `count` lines, which a header has promised."""
    found = 0
    for block in blocks(islice(lines, count)):
        found += len(block)
        if len(block) < BLOCK_LINES:
            check_complete(found, count, what)
        yield block
    check_complete(found, count, what)


def check_exhausted(lines: Iterator[Line]) -> None:
    for line in lines:
        raise line_error(line, "the file goes on past the rows that its header declares")


def line_error(line: Line, cause: str) -> InputError:
    number, text = line[0], line[1].strip()
    return InputError(f"line {number}: {cause}: {text[:80] + '…' * (len(text) > 80)!r}")


def to_number(cell: str) -> float | None:
    """A cell's value: NaN if it is missing, and None if it is text."""
    try:
        return None if "_" in cell else float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan if MISSING.fullmatch(cell.strip()) else None


def check_width(line: Line, found: int, width: int) -> None:
    if found != width:
        hint = ", so it is truncated or incomplete" if found < width else ""
        raise line_error(line, f"the row has {found} of {width} values{hint}")


def parse_numbers(block: list[Line], width: int) -> np.ndarray:
    """[len(block), width] float64 from rows separated by white space."""
    try:
        # Nothing but white space separates values here, so a comma can only be a decimal one.
        table = np.loadtxt([text.replace(",", ".") for _, text in block], comments=None, ndmin=2)
        if table.shape == (len(block), width):
            return table
    except ValueError:
        pass  # Row by row, to accept the rarer spellings and to name the line at fault.
    rows = []
    for line in block:
        rows.append([to_number(cell) for cell in line[1].replace(",", ".").split()])
        check_width(line, len(rows[-1]), width)
        if None in rows[-1]:
            raise line_error(line, f"value {rows[-1].index(None) + 1} is not a number")
    return np.array(rows, dtype=np.float64)


def read_numbers(lines: Iterator[Line], count: int, width: int, what: str = "points") -> np.ndarray:
    """[count, width] float64 from the next `count` lines."""
    parts = [parse_numbers(block, width) for block in declared_blocks(lines, count, what)]
    return np.concatenate([np.empty((0, width)), *parts])


def _check_last_number(path: Path) -> None:
    """A file cut inside its last number still parses. That shows if the rows above have fixed decimals."""
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - 4096, 0))
        *above, last = (re.split(rb"[\s,;|]+", row.strip()) for row in stream.read().split(b"\n")[-30:])
    if not re.fullmatch(rb"-?[\d.]*([eE][-+]?\d*)?", last[-1]) or len(last) < 3:
        return
    keyword = last[0] if last[0].isalpha() else None  # OBJ's rows are of several kinds
    alike = takewhile(lambda row: len(row) == len(last) and keyword in (None, row[0]), reversed(above))
    decimals = [row[-1].partition(b".")[2] for row in alike]
    lengths = set(map(len, decimals))
    padded = any(digits.endswith(b"0") or b"e" in digits.lower() for digits in decimals)
    # A few short numbers may have been typed by hand.
    fixed = len(lengths) == 1 and padded and len(decimals) >= (2 if min(lengths) >= 4 else 8)
    if fixed and min(lengths) >= 2 and len(last[-1].partition(b".")[2]) < min(lengths):
        raise InputError(f"it is truncated: its last line stops within a number, at {last[-1].decode()!r}")
