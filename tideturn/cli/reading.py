"""Opening a file of rows for a command, with notes and progress on the terminal."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import rich.progress

from tideturn.cli.display.console import err, printable
from tideturn.formats.files import RowFile


def open_rows(path: Path, encoding: str | None, decimal: str | None) -> RowFile:
    _keep_pandas_out()
    return RowFile(path, encoding, decimal, lambda note: err.print(printable(f"Note: {note}")), _open_with_progress)


def _open_with_progress(path: Path) -> AbstractContextManager[IO[bytes]]:
    if err.is_terminal and path.is_file():
        return rich.progress.open(path, "rb", description="Reading", console=err, transient=True)
    return path.open("rb")


class _NoPandas:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ImportError(name)


def _keep_pandas_out() -> None:
    """pyarrow tries once to import pandas, which takes longer than all else that a small file needs."""
    finder: Any = _NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
