"""How a text table is laid out: its separator, decimal mark, header and coordinate columns."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from dm3d_plugin.data.files.columns import COLOR, COORD, NORMAL, UNITS, find_triple, plain_name
from dm3d_plugin.data.files.lines import MISSING, Line, line_error, to_number
from dm3d_plugin.errors import InputError

SEPARATORS = (";", "\t", ",", "|", None)  # None is any run of white space
COMMENT = re.compile(r"\s*(//|%|#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]))")  # but not a spreadsheet's #N/A, #DIV/0! or ####
INDEX_NAME = re.compile(r"|unnamed0|(point|pt|row)?(id|index|idx|no|nr|number)|point|pt|row|i|n")
ADD_HEADER = "Add a first row that names every column, with x, y and z among them"


@dataclass(frozen=True)
class Layout:
    separator: str | None
    decimal_comma: bool
    names: list[str]  # one for each column: from the header, or else its number
    is_text: list[bool]
    axes: list[str]
    header: str | None  # the row that gave the names
    start: int  # how many lines of the sample come before the first point


def split(text: str, separator: str | None) -> list[str]:
    if '"' in text:
        text = text.strip("\n") if separator else text.strip().replace("\t", " ")
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True))]
    return [cell.strip() for cell in text.split(separator)]


def is_comment(text: str) -> bool:
    return COMMENT.match(text) is not None


def find_layout(sample: list[Line]) -> Layout:
    """The layout that a file's first lines show, or an error where they allow two readings."""
    content = [line for line in sample if not is_comment(line[1])]
    separator = max(SEPARATORS, key=lambda separator: _fit(content, separator))
    rows = {line: split(line[1], separator) for line in content}
    widths = Counter(len(cells) for cells in rows.values() if _count_numbers(cells) >= 3)
    if not widths:
        cause = "no row holds the three numbers x, y and z"
        raise line_error(content[-1], cause) if content else InputError(cause)
    width = widths.most_common(1)[0][0]
    first = next(line for line, cells in rows.items() if _is_point(cells, width))
    start = sample.index(first)
    filled = max(i + 1 for cells in rows.values() if _is_point(cells, width) for i in range(len(cells)) if cells[i])
    header, names = _find_header(sample[:start], separator, width, filled)
    _check_no_point_is_skipped([line for line in content if line < first], header, width)
    if header:  # Rows of empty cells straight after a header are points without a position.
        while sample[start - 1] in rows and rows[sample[start - 1]] == [""] * width:
            start -= 1
    points = {line: cells for line, cells in rows.items() if line >= first and len(cells) == width}
    points = {line: cells for line, cells in points.items() if _count_numbers(cells) >= 2}
    columns = list(zip(*points.values(), strict=True))
    is_text = [not any(column) or any(cell and not _is_number(cell) for cell in column) for column in columns]

    labels = [name if name and names.count(name) == 1 else str(number) for number, name in enumerate(names, 1)]
    axes = find_triple(labels, COORD) or [labels[i] for i in _unnamed_axes(columns, names, first)]
    for name in axes + (find_triple(labels, COLOR) or []) + (find_triple(labels, NORMAL) or []):
        is_text[labels.index(name)] = False
    if header is None:
        _check_headerless(first, rows[first], columns, separator)
    numbers = [(line, cell) for line, cells in points.items() for i, cell in enumerate(cells) if not is_text[i]]
    return Layout(separator, _has_decimal_comma(numbers, separator), labels, is_text, axes, header, start)


@lru_cache(maxsize=4096)  # Each cell of the sample is judged several times.
def _is_number(cell: str) -> bool:
    return bool(cell) and to_number(cell.replace(",", ".")) is not None


def _count_numbers(cells: list[str]) -> int:
    return sum(map(_is_number, cells))


def _fit(lines: list[Line], separator: str | None) -> float:
    """The fraction of numbers among the cells, summed over the rows that could be points."""
    rows = [[cell for cell in split(text, separator) if cell] for _, text in lines[-40:] if (separator or "") in text]
    return sum(numbers / len(cells) for cells in rows if (numbers := _count_numbers(cells)) >= 3)


def _is_point(cells: list[str], width: int) -> bool:
    """Whether a row belongs to the data, even a faulty one: it must not be skipped as a title."""
    if cells == ["", *map(str, range(width - 1))]:  # pandas' header over unnamed columns
        return False
    numbers = _count_numbers(cells)
    if len(cells) == width and all(map(MISSING.fullmatch, cells)):
        return any(cells)
    return numbers >= 2 and (len(cells) == width or _is_number(cells[0]))


def _check_no_point_is_skipped(preamble: list[Line], header: str | None, width: int) -> None:
    """A row of numbers below the header, or straight above the points, is a faulty point and no title."""
    below_header = list(takewhile(lambda line: line[1] != header, reversed(preamble)))
    has_header = len(below_header) < len(preamble)
    for line in below_header if has_header else below_header[:1]:
        numbers = re.findall(r"(?<![\w.])\d+(?:\.\d+)?", line[1])
        is_point = len(numbers) >= max(width - 1, 3) and any("." in number for number in numbers)
        if (has_header and len(numbers) >= 2) or (is_point and len(re.findall(r"[^\W\d]+", line[1])) <= 2):
            raise line_error(line, "this may be a point with text among its numbers. Fix it, or put # before it")


def _find_header(preamble: list[Line], separator: str | None, width: int, filled: int) -> tuple[str | None, list[str]]:
    """The row above the data that names the columns, if any, and a name (perhaps empty) for each column.

    Rows have `width` cells, of which those after the first `filled` are empty.
    """
    headings = {line: UNITS.sub("", line[1]).lstrip("#/% ") for line in reversed(preamble)}
    for line, text in headings.items():
        for names in (split(text, option) for option in (separator, *SEPARATORS)):
            if len(names) == width - 1 and separator in (None, "\t") and text.startswith('"'):
                names = ["", *names]  # R writes nothing over its row names.
            if len(names) >= filled and find_triple(names[: width if len(names) <= width else 3], COORD):
                return line[1], (names + [""] * width)[:width]
    fallback: tuple[str | None, list[str]] = (None, [""] * width)
    for line, text in headings.items():
        names = split(text, separator)
        if {"lat", "latitude"} & set(map(plain_name, names)) and len(names) == width:
            raise line_error(line, "latitude and longitude are angles; project the points to metres or feet first")
        if find_triple(names, COORD) and (len(names) < width or not is_comment(line[1]) and separator):
            raise line_error(line, f"the header names {len(names)} columns, but the rows have {width}")
        if len(names) == width and all(names[1:filled]) and not is_comment(line[1]):
            fallback = (line[1], [names[0] or "index", *names[1:]])
    return fallback


def _unnamed_axes(columns: list[tuple[str, ...]], names: list[str], first: Line) -> list[int]:
    """The first three columns of numbers, after any that the header calls an index."""
    numeric = [
        i for i, column in enumerate(columns) if _count_numbers(list(column)) * 2 >= max(sum(map(bool, column)), 1)
    ]
    if len(numeric) > 3 and names[numeric[0]] and INDEX_NAME.fullmatch(plain_name(names[numeric[0]])):
        numeric = numeric[1:]
    elif len(numeric) > 3 and _looks_like_index(columns[numeric[0]], columns[numeric[1]] + columns[numeric[3]]):
        raise line_error(first, f"the first column may be x or a point number. {ADD_HEADER}")
    if len(numeric) < 3 or any(any(columns[i]) for i in range(numeric[0], numeric[2]) if i not in numeric):
        raise line_error(first, f"it is unclear which columns are the coordinates. {ADD_HEADER}")
    return numeric[:3]


def _looks_like_index(column: tuple[str, ...], others: tuple[str, ...]) -> bool:
    if len(column) < 3 or not all(cell.isdecimal() for cell in column):
        return False
    values = list(map(int, column))
    return values == sorted(set(values)) and any("." in cell or "," in cell for cell in others)


def _check_headerless(first: Line, cells: list[str], columns: list[tuple[str, ...]], separator: str | None) -> None:
    below = [cell for column in columns[:3] for cell in column[1:]]
    if separator and cells == list(map(str, range(len(cells)))) and below and all("." in cell for cell in below):
        raise line_error(first, "this may be a point or a header of column numbers. Name the columns x, y and z")
    all_whole = separator == "," and len(cells) >= 6 and all(re.fullmatch(r"-?\d+", cell) for cell in below)
    if all_whole and ("-0" in columns[0] or any(re.fullmatch(r"0\d+", cell) for cell in columns[1] + columns[3])):
        raise line_error(first, "commas seem to mark both columns and decimals. Separate columns with semicolons")


def _has_decimal_comma(numbers: list[tuple[Line, str]], separator: str | None) -> bool:
    commas = [(line, cell) for line, cell in numbers if "," in cell and _is_number(cell)]
    if not commas:
        return False
    if separator != ";" and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for _, cell in commas):
        line, cell = commas[0]
        raise line_error(line, f"the comma in {cell} may mark decimals or thousands. Save numbers with decimal points")
    return True
