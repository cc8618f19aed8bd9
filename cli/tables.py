"""Tables for a terminal or a pipe. What stands in them stays text."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text


def new_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # So that grep finds a whole sentence on one line.
    return console


def table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    shown = Table(*columns, box=None, header_style="dim")
    shown.columns[0].no_wrap = True
    for row in rows:
        shown.add_row(*(cell if isinstance(cell, Text) else Text("" if cell is None else str(cell)) for cell in row))
    return shown
