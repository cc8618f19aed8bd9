"""CSV that a spreadsheet opens with its names as they were written, and never as formulas."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

_SIGNS = "=+\\-@\uff1d\uff0b\uff0d\uff20"
# Where lists are written with semicolons, a spreadsheet starts a new cell at each, whatever the quotes.
_FORMULA = re.compile(rf"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[{_SIGNS}])")
# The letters that a number, a date or a time may have.
_MONTHS = "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember|t)?|oct(ober)?|nov(ember)?"
_NUMERIC = re.compile(rf"(?=.*\d)([\d\W]|{_MONTHS}|dec(ember)?|[ap]m|[etz])++|\s*(true|false)\s*|['#].*", re.I | re.S)


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]], dates: Collection[str] = ()) -> bytes:
    """The text in `dates` is meant to be read as dates. Without the byte order mark, Excel would not read UTF-8."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(columns)
    for row in rows:
        cells = ((row[column], column in dates) for column in columns)
        writer.writerow(as_text(cell) if isinstance(cell, str) and not is_date else cell for cell, is_date in cells)
    return out.getvalue().encode("utf-8-sig", errors="replace")


def as_text(cell: str) -> str:
    """An apostrophe goes before what a spreadsheet would compute, or would turn into a number or a date."""
    if _NUMERIC.fullmatch(cell) and not _FORMULA.match(cell):
        cell = f"'{cell}"
    return _FORMULA.sub("'", cell)
