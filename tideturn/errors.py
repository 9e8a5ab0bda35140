"""Errors whose message is meant for the user."""

import difflib
from collections.abc import Iterable

REJECTION_CODES = (
    *("invalid_json", "invalid_avro", "not_an_object", "ragged_row", "too_large", "too_deep", "duplicate_field"),
    *("not_a_number", "out_of_range", "unsupported_value", "bad_time", "bad_weight", "too_many_classes"),
    *("continuous_target", "missing_group", "missing_id", "missing_label"),
)


class TideturnError(Exception):
    """Something that the user can put right. Commands print the message and exit with status 2."""

    exit_status = 2


class CrashError(TideturnError):
    """A failure that is no fault of the user's, and that a restart may cure. Commands exit with status 1."""

    exit_status = 1


class ConfigError(TideturnError, ValueError):
    """A wrong option, setting or config key."""


class DataError(TideturnError, ValueError):
    """An `X` or `y` of the wrong shape, or with the wrong columns."""


class StateError(TideturnError):
    """A model file or checkpoint that cannot be read."""


class InputLostError(TideturnError):
    """Records that a model needs are no longer in Kafka."""


class BadRecordError(TideturnError, ValueError):
    """A record that is set aside whole. `code` is one of REJECTION_CODES, so that it can be counted."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


def quoted(value: object) -> str:
    """A user's value, short enough for a message or a header."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def unknown_name(what: str, name: str, known: Iterable[str]) -> ConfigError:
    """The error for a misspelt name, with the nearest right one or else the choices."""
    choices = list(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    listed = ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {listed or '(none)'}"
    return ConfigError(f"unknown {what} {quoted(name)}; {hint}")
