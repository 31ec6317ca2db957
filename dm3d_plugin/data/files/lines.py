"""Rows of numbers in text, for every format that has them. NumPy parses them a block at a time."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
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


def extended_lines(lines: Iterator[Line], columns: dict[str, np.ndarray], skip: int = 0) -> Iterator[bytes]:
    """All the lines. After the first `skip`, each has the next row of `columns` added, for as long as they last."""
    yield from (f"{text.rstrip()}\n".encode() for _, text in islice(lines, skip))
    pattern = "%s" + "".join(" %.4g" if column.dtype.kind == "f" else " %d" for column in columns.values()) + "\n"
    for start in range(0, min(map(len, columns.values())), BLOCK_LINES):
        rows = zip(*(column[start : start + BLOCK_LINES].tolist() for column in columns.values()), strict=True)
        yield "".join(pattern % (line[1].rstrip(), *row) for row, line in zip(rows, lines, strict=False)).encode()
    yield from (f"{text.rstrip()}\n".encode() for _, text in lines)
