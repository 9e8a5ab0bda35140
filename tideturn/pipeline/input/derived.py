"""Fields made from a record's own values: the calendar, address prefixes and ranks."""

import datetime
import functools
import ipaddress
import math
from collections.abc import Callable
from typing import Any
from zoneinfo import ZoneInfo

from tideturn.errors import BadRecordError
from tideturn.learners.base import Floats
from tideturn.pipeline.input.times import TimeReader
from tideturn.pipeline.spec import Spec

Columns = dict[str, list[Any]]

_PREFIX_BITS = {4: (8, 16, 24), 6: (32, 48, 64)}
_PREFIXES = ("wide", "middle", "narrow")
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_SEASONS = ("Dec-Feb", "Mar-May", "Jun-Aug", "Sep-Nov")  # By month, to suit both hemispheres.
# The parts of the calendar, and how many values each has that is categorical.
CALENDAR = {"hour": 24, "hour_sin": 0, "hour_cos": 0, "weekday": len(_WEEKDAYS), "season": len(_SEASONS)}


def derive(
    spec: Spec, column_of: Callable[[str], list[Any]], time_reader: TimeReader, faults: dict[int, BadRecordError]
) -> tuple[Floats | None, Columns]:
    """The rows' times; and new columns, with replacements for those of ordered categories."""
    times = time_reader.read_all(column_of(spec.time), faults) if spec.time and spec.uses_times else None
    columns: Columns = {}
    for name, rule in spec.features.items():
        if rule == "ip":
            prefixes = [_prefixes(value) if type(value) is str else (None,) * 3 for value in column_of(name)]
            columns |= {f"{name}:{part}": [each[i] for each in prefixes] for i, part in enumerate(_PREFIXES)}
        elif isinstance(rule, list):
            ranks = {category: float(rank) for rank, category in enumerate(rule)}
            columns[name] = [
                ranks.get(value.strip(), value) if type(value) is str else value for value in column_of(name)
            ]
    if times is not None and spec.has_calendar:
        dates = [
            _calendar(minute, spec.timezone) if minute == minute else (None,) * 5 for minute in (times // 60).tolist()
        ]
        columns |= {f"{spec.time}:{part}": [each[i] for each in dates] for i, part in enumerate(CALENDAR)}
    return times, columns


@functools.lru_cache(maxsize=4096)
def _prefixes(text: str) -> tuple[str | None, ...]:
    try:
        address = ipaddress.ip_address(text.strip()[:64])
    except ValueError:
        return (None,) * 3
    spare_bits = [(bits, address.max_prefixlen - bits) for bits in _PREFIX_BITS[address.version]]
    return tuple(f"{type(address)(int(address) >> spare << spare)}/{bits}" for bits, spare in spare_bits)


@functools.lru_cache(maxsize=4096)
def _calendar(minute: float, timezone: str) -> tuple[Any, ...]:
    local = datetime.datetime.fromtimestamp(60 * minute, ZoneInfo(timezone))
    angle = 2 * math.pi * (local.hour + local.minute / 60) / 24
    return (
        f"{local.hour:02}h",
        math.sin(angle),
        math.cos(angle),
        _WEEKDAYS[local.weekday()],
        _SEASONS[local.month % 12 // 3],
    )
