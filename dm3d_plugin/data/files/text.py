"""XYZ, TXT, CSV and PTS: one point a row."""

import csv
from collections.abc import Iterator
from itertools import chain, compress, islice
from pathlib import Path

import numpy as np

from dm3d_plugin.data.files import checks
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import COORD, find_triple, named_cloud, unnamed_cloud
from dm3d_plugin.data.files.layout import Layout, find_layout, is_comment, split
from dm3d_plugin.data.files.lines import Line, blocks, check_width, line_error, open_lines, to_number
from dm3d_plugin.errors import InputError

TEXT_SUFFIXES = (".xyz", ".txt", ".csv", ".tsv", ".asc", ".pts")
SAMPLE_LINES = 200
# Swapping the marks makes a stray point, which may group thousands, an error rather than another number.
SWAP_MARKS = str.maketrans(",.", ".,")


def read_text(path: Path, intensity_first: bool) -> Cloud:
    with open_lines(path, comments=True) as lines:
        sample = _sample(lines)
        _check_size(path, sample)
        try:
            layout = find_layout(sample)
            # PTS puts the number of points before each scan.
            counts = [int(text) for _, text in sample[: layout.start] if text.strip().isdecimal()][-1:]
            checks.check_limit(sum(counts))
            parts, found = [], 0
            for block in blocks(chain(sample[layout.start :], lines)):
                parts.append(_parse_block(block, layout, counts))
                checks.check_limit(found := found + len(parts[-1]))
        except csv.Error as error:
            raise InputError(f"it is not a table of points ({error})") from error
    checks.check_complete(found, sum(counts))
    if counts and found > sum(counts):
        raise InputError(f"it declares {sum(counts):,} points, but holds {found:,}")
    fields = _join(parts, layout)
    if find_triple(layout.names, COORD):
        return named_cloud(fields, axes=layout.axes)
    return unnamed_cloud(fields, layout.axes, intensity_first)


def _sample(lines: Iterator[Line]) -> list[Line]:
    """The first lines, and more for as long as they are comments or a sensor's points without a position."""
    sample: list[Line] = []
    while more := list(islice(lines, SAMPLE_LINES)):
        sample += more
        if sum(any(map(str.isdigit, text)) and not is_comment(text) for _, text in more) > SAMPLE_LINES // 4:
            break
        if len(sample) > 1_000_000:
            break
    return sample


def _check_size(path: Path, sample: list[Line]) -> None:
    """Refuse at once a file that would pass the limit even if its rows were half as long again as those seen."""
    longest = max((len(text) for _, text in sample[-40:]), default=1)
    size = path.stat().st_size
    if size > 1.5 * max(longest, 40) * checks.MAX_POINTS:
        checks.check_limit(size // longest, "points, judging by its size")


def _parse_block(block: list[Line], layout: Layout, counts: list[int]) -> np.ndarray:
    """One record for each point in the block. The point counts of further scans are added to `counts`."""
    dtype = np.dtype([(name, "O" if text else "f8") for name, text in zip(layout.names, layout.is_text, strict=True)])
    if (records := _parse_at_once([text for _, text in block], layout, dtype)) is not None:
        return records
    rows = []
    for line in block:
        if counts and line[1].strip().isdecimal():
            counts.append(int(line[1]))
        elif line[1] != layout.header and not is_comment(line[1]):
            rows.append(_parse_row(line, layout))
    return np.array(rows, dtype)


def _parse_at_once(texts: list[str], layout: Layout, dtype: np.dtype) -> np.ndarray | None:
    """The records, or None if the rows hold a comment, a rare spelling or a fault, and must be read one by one."""
    if (layout.decimal_comma and layout.separator == ",") or (layout.is_text[0] and any(map(is_comment, texts))):
        return None
    marks = SWAP_MARKS if layout.decimal_comma else {}
    text = "".join(texts).translate(marks) if marks else "".join(texts)
    if layout.separator and not any(layout.is_text):
        text = _fill_gaps(text, layout.separator)
    try:
        records = np.loadtxt(text.split("\n"), dtype, delimiter=layout.separator, comments=None, quotechar='"', ndmin=1)
    except ValueError:
        return None
    for name in compress(layout.names, layout.is_text):
        cleaned = {cell: cell.strip().translate(marks) for cell in set(records[name])}
        records[name] = list(map(cleaned.get, records[name]))
    return records if len(records) == len(texts) else None


def _fill_gaps(text: str, separator: str) -> str:
    """Spell out the empty cells, which NumPy does not take for missing values."""
    text = "\n" + text
    for left, right in [(separator, separator)] * 2 + [("\n", separator), (separator, "\n")]:
        text = text.replace(left + right, f"{left}nan{right}")
    return text


def _join(parts: list[np.ndarray], layout: Layout) -> dict[str, np.ndarray]:
    """Whole columns. Those that were empty in the first rows may turn out to hold numbers, or nothing."""
    fields = {name: np.concatenate([part[name] for part in parts]) for name in layout.names}
    while fields[last := next(reversed(fields))].dtype.hasobject and not any(fields[last]):
        del fields[last]
    for name in compress(list(fields), layout.is_text):
        if all(to_number(cell) is not None for cell in fields[name]):
            fields[name] = np.array([to_number(cell) for cell in fields[name]])
    return fields


def _parse_row(line: Line, layout: Layout) -> tuple[float | str, ...]:
    cells, width = split(line[1], layout.separator), len(layout.names)
    if len(cells) > width and is_comment(cells[width]):
        del cells[width:]
    while len(cells) > width and not cells[-1]:
        cells.pop()
    check_width(line, len(cells), width)
    row: list[float | str] = []
    for name, cell, is_text in zip(layout.names, cells, layout.is_text, strict=True):
        value = cell if is_text else to_number(cell.translate(SWAP_MARKS) if layout.decimal_comma else cell)
        if value is None:
            hint = " (use one decimal mark throughout, and no thousands separators)" * ("," in cell or "." in cell)
            raise line_error(line, f"{cell[:40]!r} in column {name} is not a number{hint}")
        row.append(value)
    return tuple(row)
