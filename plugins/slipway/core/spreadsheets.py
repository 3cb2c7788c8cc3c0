"""CSV in which a spreadsheet finds no formula."""

import csv
import io
from collections.abc import Iterable

# A spreadsheet runs a cell that begins with one of these, in ASCII or at full width.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def csv_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([headings, *(map(_cell, row) for row in rows)])
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, int | float):
        return value
    text = str(value or "")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
