"""Log lines, for people or as JSON."""

import datetime
import logging
import sys
from typing import Any

import msgspec

from tideturn.cli.display.console import printable

_PLACE = ("pipeline", "stage", "partition")


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pipeline, stage, partition = map(vars(record).get, _PLACE)
        place = "" if partition is None else f"{pipeline}{'' if stage == 'model' else f'.{stage}'}[{partition}]: "
        message = "\n".join(map(printable, record.message.splitlines()))
        return f"{self.formatTime(record)} {record.levelname} {place}{message}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC),
            "level": record.levelname.lower(),
            **{key: value for key, value in vars(record).items() if key in _PLACE},
            "message": record.getMessage().encode(errors="replace").decode(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return msgspec.json.encode(line, enc_hook=str).decode()


def start_logging(*, verbose: bool = False, as_json: bool = False) -> None:
    """Only the first call counts."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    # The libraries log each retry as an error. What matters reaches us as an exception.
    logging.basicConfig(handlers=[handler], level=logging.INFO if verbose else logging.CRITICAL)
    logging.getLogger("tideturn").setLevel(logging.INFO)
