"""Records' times as people and programs write them, and durations."""

import datetime
import functools
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from tideturn.errors import BadRecordError, ConfigError, quoted
from tideturn.learners.base import Floats
from tideturn.pipeline.input.cells import CellMakers, NestedValue, as_json_value, is_text
from tideturn.pipeline.input.spellings import plain_text

DAY_FIRST, MONTH_FIRST, EPOCH, SPREADSHEET = NAMED_FORMATS = ("day first", "month first", "epoch", "excel")

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LAST_SECOND = 1e11  # The year 5138. Larger epochs are in milli-, micro- or nanoseconds.
_PLAUSIBLE_SECONDS = (1e8, 1e10)  # From 1973 to 2286, and as far before 1970.
_SPREADSHEET_START = datetime.datetime(1899, 12, 30)
_MAX_LENGTH = 100
_COMPACT = re.compile(r"(19|20)\d{6}(\d{4}(\d\d)?)?")
_COMPACT_HOUR = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])")
_SURVEYED_HOURS = 200
_CLOCK_AND_ZONE = re.compile(
    r"(?:T|[ ,:_-]+|\b)(?:at )?(?<!\d)(?P<hour>[012]?\d):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?(?![\d:])"
    r"(?: ?(?P<half>[AaPp])\.?[Mm]\b\.?)?"
    r"(?: ?(?P<zone>[A-Z][A-Za-z_]*(?:/[\w+-]+)+|Z|[A-Z]{3,4}\b))?(?: ?(?P<offset>[+-]\d\d(?::?\d\d)?))?"
    r"(?: ?\[(?P<region>[\w/+-]+)\]| \([\w ]+\)| [A-Z]{3,4}$)?"
)
_NUMBERED_DATE = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d\d(?:\d\d)?)")
_YEAR_FIRST = re.compile(r"(\d{4})([/.-])(\d\d?)(?:\2(\d\d?))?|(\d{4})(\d\d)(\d\d)")
# Hours from UTC of the abbreviations that mean one thing only. CST and IST, for two, do not.
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_DAY_OR_MONTH = (
    f"could have its day or its month first; set `time_format` to {DAY_FIRST!r}, to {MONTH_FIRST!r}, "
    "or to a pattern such as '%d/%m/%Y %H:%M'"
)


class _InDoubtError(ValueError):
    """The value may well be a time, but more than one."""


def seconds_in(duration: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([smhdw])", duration.strip())):
        raise ConfigError(f"{quoted(duration)} is not a duration such as 90s, 15m, 6h, 30d or 2w")
    return float(match[1]) * _SECONDS[match[2]]


def check_time_format(time_format: str) -> None:
    if time_format not in NAMED_FORMATS:
        try:
            sample = datetime.datetime(2018, 1, 31, tzinfo=datetime.UTC)
            if datetime.datetime.strptime(sample.strftime(time_format), time_format).year == sample.year:
                return
        except (ValueError, re.error):
            pass
        named = ", ".join(map(repr, NAMED_FORMATS))
        raise ConfigError(f"time_format must be a pattern with a year, such as '%d/%m/%Y %H:%M', or one of {named}")


class TimeReader:
    """Each value is read on its own, so that what came before it, and how rows were batched, cannot matter."""

    def __init__(self, timezone: str, time_format: str | None, makers: CellMakers) -> None:
        self._zone, self._format, self._makers = ZoneInfo(timezone), time_format, makers
        self._pattern = None if time_format in NAMED_FORMATS else time_format

    def read_all(self, values: Sequence[Any], faults: dict[int, BadRecordError]) -> Floats:
        """`read` for each. A row with a value that is no time is added to `faults`."""
        times, known = np.empty(len(values)), dict[str, float]()
        for row, value in enumerate(values):
            try:
                if type(value) is str:  # Many rows often share one time.
                    times[row] = known[value] = known[value] if value in known else self.read(value)
                else:
                    times[row] = self.read(value)
            except BadRecordError as fault:
                faults.setdefault(row, fault)
                times[row] = math.nan
        return times

    def read(self, value: Any) -> float:
        """Epoch seconds, or NaN where there is no time."""
        if type(value) in (float, int) and 1e9 <= value < 1e10 and self._format in (None, EPOCH):
            return value  # type: ignore[no-any-return]  # The usual case, which nothing else looks like.
        try:
            return self._seconds(value)
        except _InDoubtError as doubt:
            raise BadRecordError("bad_time", f"the time {quoted(value)} {doubt}") from None
        except (ValueError, TypeError, OverflowError, NestedValue, BadRecordError):
            problem = f"does not fit time_format = {self._format!r}" if self._format else "is in no known spelling"
            hint = "" if self._format else "; give its pattern as `time_format`"
            raise BadRecordError("bad_time", f"the time {quoted(value)} {problem}{hint}") from None

    def _seconds(self, value: Any) -> float:
        if type(value) is not str:
            if isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool):
                return self._from_number(float(value))
            if (cell := self._makers.cell(value)) != cell and not is_text(cell):
                return math.nan
            return self._from_text(as_json_value(value), may_fit_pattern=isinstance(value, str | bytes))
        return self._from_text(value, may_fit_pattern=True)

    def _from_text(self, text: str, may_fit_pattern: bool) -> float:
        if self._pattern and may_fit_pattern:
            with suppress(ValueError):
                return self._stamp(datetime.datetime.strptime(text.strip(), self._pattern))
        if text[4:5] == "-":  # Most are ISO 8601, which would be slow to make a cell of.
            try:
                return self._stamp(datetime.datetime.fromisoformat(text))
            except ValueError:
                pass
        if not is_text(cell := self._makers.cell(text)):
            return self._from_number(float(text) if text.isdigit() else cell)
        if (text := plain_text(text)).startswith("0000-00-00"):  # MySQL's way to say that there is none.
            return math.nan
        with suppress(ValueError):
            return self._stamp(datetime.datetime.fromisoformat(text))
        if self._pattern or len(text) > _MAX_LENGTH:
            raise ValueError
        return self._stamp(self._parse(text))

    def _from_number(self, number: float) -> float:
        if number != number or (number == 0 and self._format != EPOCH):  # Programs write 0 for a time that is not set.
            return math.nan
        if self._pattern:
            return self._stamp(datetime.datetime.strptime(f"{number:.17g}", self._pattern))
        if self._format == SPREADSHEET:
            return self._stamp(_SPREADSHEET_START + datetime.timedelta(seconds=round(number * _SECONDS["d"])))
        if self._format != EPOCH and number.is_integer() and _COMPACT.fullmatch(digits := f"{number:.0f}"):
            with suppress(ValueError):
                return self._stamp(datetime.datetime.fromisoformat(f"{digits[:8]}T{digits[8:] or '00'}"))
        for _ in range(3):
            number = number / 1000 if abs(number) >= _LAST_SECOND else number
        if abs(number) >= _LAST_SECOND or number < -6e10:
            raise OverflowError
        if self._format != EPOCH and not _PLAUSIBLE_SECONDS[0] <= abs(number) < _PLAUSIBLE_SECONDS[1]:
            raise _InDoubtError(
                f"is no plausible epoch; set `time_format` to {SPREADSHEET!r} for a spreadsheet's serial dates, "
                f"to {EPOCH!r} for seconds from any start, or to a pattern such as '%Y%m'"
            )
        return number

    def _parse(self, text: str) -> datetime.datetime:
        """The date is parsed apart from the clock, because it repeats, and parsing it is slow."""
        if not (clock := _CLOCK_AND_ZONE.search(text)):
            return _date(text.removesuffix(" UTC"), self._format)
        hour = int(clock["hour"])
        if clock["half"]:
            hour = hour % 12 + 12 * (clock["half"] in "Pp")
        date = _date(f"{text[: clock.start()]} {text[clock.end() :]}".strip(" ,"), self._format)
        moment = date.replace(hour=hour, minute=int(clock["minute"]))
        moment += datetime.timedelta(seconds=float((clock["second"] or "0").replace(",", ".")))
        return moment.replace(tzinfo=self._zone_of(clock, moment))

    def _zone_of(self, clock: re.Match[str], moment: datetime.datetime) -> datetime.tzinfo | None:
        name = clock["region"] or clock["zone"]
        if clock["offset"]:
            return datetime.time.fromisoformat(f"00{clock['offset']}").tzinfo
        if name in _ZONE_HOURS:
            return datetime.timezone(datetime.timedelta(hours=_ZONE_HOURS[name]))
        if name in (None, self._zone.tzname(moment)):
            return None
        with suppress(LookupError, ValueError, OSError):
            if "/" in name:
                return ZoneInfo(name)
        raise _InDoubtError(f"is in the zone {name}, which could be several; set `timezone` to the one that is meant")

    def _stamp(self, moment: datetime.datetime) -> float:
        if not 1 < moment.year < 9999:  # Databases write these for "never".
            return math.nan
        return (moment if moment.tzinfo else moment.replace(tzinfo=self._zone)).timestamp()


@functools.lru_cache(maxsize=4096)
def _date(text: str, order: str | None) -> datetime.datetime:
    if parts := _YEAR_FIRST.fullmatch(text):
        year, month, day = parts.group(1, 3, 4) if parts[1] else parts.group(5, 6, 7)
        return datetime.datetime(int(year), int(month), int(day or 1))
    if parts := _NUMBERED_DATE.fullmatch(text):
        order = order if order in (DAY_FIRST, MONTH_FIRST) else _order_shown_by(parts)
        if order is None and int(parts[1]) != int(parts[3]):
            raise _InDoubtError(_DAY_OR_MONTH)
        day, month = parts.group(1, 3) if order == DAY_FIRST else parts.group(3, 1)
        return datetime.datetime.strptime(f"{day} {month} {parts[4]}", "%d %m %Y" if len(parts[4]) == 4 else "%d %m %y")
    from dateutil import parser

    # With its month in words, a date has one reading. What the parser would fill in for itself shows by differing.
    if re.search(r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", text):
        one, other = (parser.parse(text, default=datetime.datetime(year, 1, 1), ignoretz=True) for year in (2000, 2004))
        if one == other and not one.hour:
            return datetime.datetime(one.year, one.month, one.day)
    raise ValueError


def _order_shown_by(date: re.Match[str]) -> str | None:
    """No country puts the month first and writes dots."""
    return DAY_FIRST if int(date[1]) > 12 or date[2] == "." else MONTH_FIRST if int(date[3]) > 12 else None


class FormatSurvey:
    """Finds the `time_format` that a whole column shows, where single values of it are ambiguous."""

    def __init__(self) -> None:
        self._format: str | None = None
        self._doubtful: str | None = None

    def add(self, values: Iterable[Any]) -> bool:
        """Take in more of the column. True once there is no need to see more."""
        values = iter(values)
        first = list(islice(values, _SURVEYED_HOURS))
        if len(set(map(str, first))) > 1 and all(_COMPACT_HOUR.fullmatch(str(value)) for value in first):
            self._format = "%Y%m%d%H"  # One such value alone could as well be an epoch in the 2030s.
            return True
        for value in chain(first, values):
            if isinstance(value, str) and (date := _NUMBERED_DATE.match(value.strip())):
                self._format = _order_shown_by(date)
                if self._format:
                    return True
                self._doubtful = self._doubtful or (date[0] if int(date[1]) != int(date[3]) else None)
            elif not self._doubtful and any(map(str.isdigit, str(value))):
                return True
        return False

    def conclude(self) -> str | None:
        """None if no format is needed. It is an error if one is, and nothing has shown it."""
        if self._doubtful and not self._format:
            raise ConfigError(f"the time {quoted(self._doubtful)} {_DAY_OR_MONTH}")
        return self._format
