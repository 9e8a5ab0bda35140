"""The header of an ARFF file, as Weka and MOA write it. Its rows are read as CSV."""

import io
import re
from typing import Any

from tideturn.cli.console import err, printable
from tideturn.cli.delimited import Layout
from tideturn.errors import TideturnError, quoted
from tideturn.pipeline.cells import spelled_number
from tideturn.pipeline.spec import Spec

_ATTRIBUTE = re.compile(r"""@attribute\s+(?:'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)"|([^\s{]+))\s*(.*)""", re.IGNORECASE)
_SPACED = re.compile(rb"""('(?:\\.|[^'\\\n])*+'|"(?:\\.|[^"\\\n])*+")|(,)[ \t]+""")
_SAMPLE_ROWS = 1000


def find_arff_layout(sample: bytes, spec: Spec) -> Layout:
    lines = [line.strip() for line in io.StringIO(sample.decode("utf-8-sig", errors="replace"), newline="")]
    n_skipped = next((n for n, line in enumerate(lines, 1) if line.lower().startswith("@data")), 0)
    if not n_skipped:
        raise TideturnError(f"it is ARFF, but has no @data line in its first {len(sample):,} bytes")
    kinds: dict[str, str] = {}
    for found in filter(None, map(_ATTRIBUTE.match, lines[:n_skipped])):
        name = re.sub(r"\\(.)", r"\1", found[1] or found[2] or found[3] or "")
        if name in kinds:
            raise TideturnError(f"two attributes are named {quoted(name)}")
        kinds[name] = found[4]
    rows = [line for line in lines[n_skipped:] if line and not line.startswith("%")][:_SAMPLE_ROWS]
    if not kinds or any(row.startswith("{") for row in rows) or "relational" in map(str.lower, kinds.values()):
        raise TideturnError("only plain ARFF is read, with attributes and with no sparse or relational rows")
    if spec.target:
        _point_out_numbered_names(kinds, spec)
    text = "".join(rows)
    # MOA ends each row with a comma.
    names = [*kinds, *[""] * (bool(rows) and rows[0].endswith(","))]
    return Layout(",", n_skipped, names, ".", "'" if text.count("'") >= text.count('"') else '"', is_arff=True)


class TightLines:
    """Takes a stream's blocks, and gives them without the spaces after commas, which hide a quote from the parser."""

    def __init__(self) -> None:
        self._rest = b""

    def __call__(self, block: Any) -> bytes:
        text = self._rest + bytes(block)
        end = text.rfind(b"\n") + 1 if len(block) else len(text)
        end = end or len(text)  # A line too long for the parser, which will say so.
        self._rest = text[end:]
        return _SPACED.sub(rb"\1\2", text[:end]) if b", " in text or b",\t" in text else text[:end]


def _point_out_numbered_names(kinds: dict[str, str], spec: Spec) -> None:
    """Files and topics are typed by one rule, which knows no declarations."""
    settled = {name.lower() for name in (*spec.roles, *spec.ignore, *spec.categorical, *spec.numeric)}
    for name, kind in kinds.items():
        values = kind.strip("{}").split(",") if kind.startswith("{") and name.lower() not in settled else []
        if len(values) > 2 and any(spelled_number(value.strip(" '\"")) is not None for value in values):
            err.print(
                printable(f"Note: {name} is nominal, but has numbers. To read them as names: --categorical {name}")
            )
