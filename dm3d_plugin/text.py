"""Users' names and our tables, as text."""

import io
import re
from collections.abc import Sequence

LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def printable(text: object) -> str:
    """Text that can be printed, drawn and saved. A file name's bytes that are not UTF-8 become escapes."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def escape_markdown(text: str) -> str:
    """An underscore inside a word, and brackets without a link, are text already."""
    return re.sub(r"[\\|*`<$]|\b_|_\b|(?<=\])\(", r"\\\g<0>", printable(text))


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool = False) -> str:
    """A table whose first column holds names, and the others figures. No cell is cut short or read as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def cell(text: str) -> Text:
        return Text(escape_markdown(text) if markdown else printable(text))

    columns = [Column(cell(name), justify="right" if number else "left") for number, name in enumerate(header)]
    table = Table(*columns, box=box.MARKDOWN if markdown else None)
    for row in rows:
        table.add_row(*map(cell, row))
    written = io.StringIO()
    Console(file=written, width=10_000, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in written.getvalue().splitlines() if line.strip())


def format_latex(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str) -> str:
    """The same table for LaTeX, with the package booktabs."""
    first, *others = (" & ".join(printable(cell).translate(LATEX) for cell in row) + r" \\" for row in (header, *rows))
    start = [r"\begin{table}", rf"\caption{{{printable(caption).translate(LATEX)}}}"]
    start += [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule"]
    return "\n".join([*start, first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
