"""Users' names and our tables, as text."""

import io
from collections.abc import Sequence


def printable(text: object) -> str:
    """Text that can be printed, drawn and saved. A file name's bytes that are not UTF-8 become escapes."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool = False) -> str:
    """A table whose first column holds names, and the others figures. No cell is cut short or read as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def cell(text: str) -> Text:
        return Text(printable(text).replace("|", r"\|") if markdown else printable(text))

    columns = [Column(cell(name), justify="right" if number else "left") for number, name in enumerate(header)]
    table = Table(*columns, box=box.MARKDOWN if markdown else None)
    for row in rows:
        table.add_row(*map(cell, row))
    written = io.StringIO()
    Console(file=written, width=10_000, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in written.getvalue().splitlines() if line.strip())
