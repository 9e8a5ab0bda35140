"""Ids and groups, which are compared as text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tideturn.errors import BadRecordError
from tideturn.pipeline.input.cells import NESTED_TYPES, as_json_value, is_nothing

MAX_NAME_LENGTH = 1000


def as_name(value: Any) -> str | None:
    """17, 17.0 and "17" are the same name. None if the value is missing, or is no single value."""
    if isinstance(value, str):
        return (value if value.isascii() else value.encode(errors="replace").decode()).strip() or None
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if isinstance(value, float):
        return None if value != value else str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, int):
        return str(value).lower()
    return None if is_nothing(value) or isinstance(value, NESTED_TYPES) else as_name(as_json_value(value))


def as_names(values: Iterable[Any]) -> list[str | None]:
    """A name that is too long is None too."""
    names = [str(value) if type(value) is int else as_name(value) for value in values]
    if max(map(len, filter(None, names)), default=0) > MAX_NAME_LENGTH:
        return [name if name and len(name) <= MAX_NAME_LENGTH else None for name in names]
    return names


def unnamed(field: str | None, code: str) -> BadRecordError:
    return BadRecordError(code, f"{field!r} is missing, or is not a short, single value")
