"""A spreadsheet's table as CSV, so that titles, empty rows and typed amounts are treated as in any other table."""

import csv
import io
from collections.abc import Callable
from itertools import islice
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from tideturn.errors import TideturnError, quoted
from tideturn.pipeline.input.cells import LARGEST_EXACT, as_json_value

_HEADER_ROWS = 60


def workbook_as_csv(stream: IO[bytes], target: str | None, note: Callable[[str], None]) -> bytes:
    """The first visible sheet that names the target, or else the first that is not empty."""
    try:
        workbook = CalamineWorkbook.from_filelike(stream)
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [sheet for sheet in map(workbook.get_sheet_by_name, names) if sheet.height]
    except CalamineError as error:
        raise TideturnError(f"it is not a workbook that can be read ({error})") from None
    if not sheets:
        raise TideturnError("the workbook is empty")
    sheet = next((sheet for sheet in sheets if target and _has_heading(sheet, target)), sheets[0])
    if len(sheets) > 1:
        note(f"of the workbook's {len(sheets)} sheets, only {quoted(sheet.name)} is read")
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell_text, row) for row in sheet.iter_rows())
    return text.getvalue().encode()


def _has_heading(sheet: Any, name: str) -> bool:
    return any(
        str(cell).strip().lower() == name.lower() for row in islice(sheet.iter_rows(), _HEADER_ROWS) for cell in row
    )


def _cell_text(cell: Any) -> Any:
    if isinstance(cell, float):  # A sheet keeps whole numbers as floats too.
        return int(cell) if cell.is_integer() and abs(cell) < LARGEST_EXACT else cell
    return str(cell).lower() if isinstance(cell, bool) else as_json_value(cell)
