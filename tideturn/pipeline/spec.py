"""What a pipeline is asked to be, and how that is settled against what its state records."""

import math
import zoneinfo
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tideturn.errors import ConfigError, unknown_name
from tideturn.learners.detector import ROWS_BETWEEN_FALSE_ALARMS
from tideturn.learners.registry import learner_type, resolve_name, validated, vouch_for
from tideturn.pipeline.input.cells import CellMakers
from tideturn.pipeline.input.spellings import MISSING_VALUES
from tideturn.pipeline.input.times import TimeReader, check_time_format, seconds_in

_SUPERVISED = ["classification", "regression"]
_ONLY_FOR = {
    "lags": _SUPERVISED,
    "horizon": _SUPERVISED,
    "late_labels": _SUPERVISED,
    "label_delay": _SUPERVISED,
    "weight": _SUPERVISED,
    "text": _SUPERVISED,
    "class_weights": ["classification"],
    "thresholds": ["classification"],
    "alert_rate": ["classification"],
    "coverage": ["regression"],
}

# These say what is predicted, for whom and by which learner, so no model outlives a change to them. All other keys
# are policy, which may change while the model is kept.
IDENTITY = ("task", "target", "horizon", "label_delay", "group_by", "learner")
FREE_ON_LOADING = ("target",)  # A model from a file may be used on data that has another name for it.

# A field that the options put in the first list of a pair leaves the stored second one.
_RIVAL_LISTS = (
    *(("numeric", "categorical"), ("categorical", "numeric")),
    *(("numeric", "text"), ("text", "numeric"), ("ignore", "text")),
)

_WINDOWS, _ROW_WINDOWS = ("10m", "1h", "1d"), (10, 100, 1000)
_MAX_ENTITIES = 100_000


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    """A pipeline's learner, settings and field roles."""

    task: str = "classification"
    learner: str = "auto"
    settings: dict[str, Any] = {}
    target: Annotated[str, Meta(min_length=1)] | None = None
    id: str | None = None
    time: str | None = None
    time_format: str | None = None
    decimal: Literal[".", ","] | None = None
    group_by: str | None = None
    max_full_groups: Annotated[int, Meta(ge=0)] = 32
    late_labels: bool = False  # Set by the config, from its `labels` and `label_wait`.
    timezone: str = "UTC"
    ignore: frozenset[str] = frozenset()
    numeric: frozenset[str] = frozenset()
    categorical: frozenset[str] = frozenset()
    text: frozenset[str] = frozenset()
    weight: str | None = None
    missing_values: frozenset[str] = frozenset(MISSING_VALUES)
    features: dict[str, Literal["log", "zscore", "range", "ip"] | list[str]] = {}
    calendar: bool | None = None
    lags: Annotated[int, Meta(ge=0, le=1000)] | list[Annotated[int, Meta(ge=1, le=1_000_000)] | str] = 0
    horizon: Annotated[int, Meta(ge=0, le=100_000)] | str = 0  # Here and in `lags`, text is a duration.
    entities: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(max_length=8)] = []
    windows: Annotated[list[str], Meta(max_length=8)] = []
    max_entities: Annotated[int, Meta(ge=1, le=10_000_000)] = _MAX_ENTITIES
    label_delay: Annotated[int, Meta(ge=0, le=1_000_000)] = 0
    class_weights: dict[str, Annotated[float, Meta(ge=1e-9, le=1e9)]] = {}
    thresholds: dict[str, Annotated[float, Meta(gt=0, le=1)]] = {}
    alert_rate: dict[str, Annotated[float, Meta(gt=0, lt=1)]] = {}
    coverage: Annotated[float, Meta(ge=0.1, le=0.999)] = 0.9
    watch_changes: bool = True
    rows_between_false_alarms: Annotated[float, Meta(ge=1000, le=1e15)] = ROWS_BETWEEN_FALSE_ALARMS
    max_features: Annotated[int, Meta(ge=1, le=100_000)] = 2000
    max_classes: Annotated[int, Meta(ge=2, le=4096)] = 256
    max_categories: Annotated[int, Meta(ge=2, le=65_536)] = 255

    @property
    def roles(self) -> list[str]:
        """The fields that have a job other than being a feature."""
        return [name for name in (self.target, self.id, self.time) if name]

    @property
    def named_fields(self) -> set[str]:
        """Every field that a key names."""
        listed = self.ignore | self.numeric | self.categorical | self.text
        return {*self.roles, *listed, *self.features, *self.entities, *filter(None, [self.group_by, self.weight])}

    @property
    def nested_names(self) -> list[str]:
        """The fields that readers must find by name, and that may lie inside an object."""
        names = (*self.roles, *self.features, *self.entities, self.group_by or "", self.weight or "")
        return [name for name in names if "." in name]

    @property
    def holds_rows(self) -> bool:
        """Whether a row is learned some time after it was predicted."""
        return bool(self.late_labels or self.label_delay or self.horizon)

    @property
    def needs_store(self) -> bool:
        """Whether the state can be too large for memory."""
        return self.late_labels or bool(self.group_by)

    @property
    def has_calendar(self) -> bool:
        return bool(self.time) and (self.task != "clustering" if self.calendar is None else self.calendar)

    @property
    def derives_fields(self) -> bool:
        """Whether readers have more to do than read."""
        return self.uses_times or any(rule == "ip" or isinstance(rule, list) for rule in self.features.values())

    @property
    def uses_times(self) -> bool:
        """Whether the model itself has a use for each row's time."""
        is_needed = self.task == "clustering" or bool(self.entities) or self.is_dated
        return self.has_calendar or (bool(self.time) and is_needed)

    @property
    def is_dated(self) -> bool:
        """Whether a lag or the horizon is a duration."""
        return isinstance(self.horizon, str) or bool(self.dated_lags)

    @property
    def is_ordered(self) -> bool:
        """Whether the order of rows has a meaning, so that they must not be shuffled."""
        return bool(self.lags or self.horizon or self.label_delay or self.entities)

    def cell_makers(self) -> CellMakers:
        return CellMakers(self.missing_values, self.decimal)

    def time_reader(self) -> TimeReader:
        return TimeReader(self.timezone, self.time_format, self.cell_makers())

    @property
    def rows_ahead(self) -> int:
        """The horizon as row-counted lags see it. One that is a duration lets them begin with the row's own target."""
        return 1 if isinstance(self.horizon, str) else self.horizon

    @property
    def seconds_ahead(self) -> float:
        """The horizon if it is a duration, and otherwise 0."""
        return seconds_in(self.horizon) if isinstance(self.horizon, str) else 0.0

    @property
    def lag_fields(self) -> dict[str, int | str]:
        """Each lag's feature, and how many rows or how long before the predicted one it looks."""
        nearest = max(1, self.rows_ahead)
        lags = self.lags if isinstance(self.lags, list) else range(nearest, nearest + self.lags)
        return {f"{self.target or 'y'}:lag{''.join(str(lag).split())}": lag for lag in lags}

    @property
    def row_lags(self) -> dict[str, int]:
        return {name: lag for name, lag in self.lag_fields.items() if isinstance(lag, int)}

    @property
    def dated_lags(self) -> dict[str, float]:
        """In seconds."""
        return {name: seconds_in(lag) for name, lag in self.lag_fields.items() if isinstance(lag, str)}

    @property
    def window_lengths(self) -> dict[str, float]:
        """The windows of the entities' histories by name, shortest first: in seconds or, with no `time`, in rows."""
        if not self.time:
            return {f"{n_rows}_rows": n_rows for n_rows in _ROW_WINDOWS}
        windows = sorted(self.windows or _WINDOWS, key=seconds_in)
        return {"".join(window.split()): seconds_in(window) for window in windows}

    @property
    def declared_fields(self) -> dict[str, bool]:
        """The features that exist before any row, and whether each is categorical."""
        numeric = {*self.numeric, *(name for name, rule in self.features.items() if rule != "ip")}
        lags = dict.fromkeys(self.lag_fields, self.task == "classification")
        names = self.categorical | self.text
        return {name: name in names for name in numeric | names if self.is_feature(name)} | lags

    def check_columns(self, names: Collection[str], known_fields: Collection[str]) -> None:
        """Refuse a key that names a field which a table cannot have."""
        optional = {*names, *known_fields, *[self.target] * self.late_labels}
        for field in sorted(self.named_fields - optional):
            if not any(name.startswith(f"{field}.") or field.startswith(f"{name}.") for name in names):
                raise unknown_name("column", field, names)

    def is_feature(self, name: str) -> bool:
        """False for the target, id, time and ignored fields, and for all that is nested in them.

        A weight is often worked out from the label, so it is a feature only where another key makes it one.
        """
        if name == self.weight and name not in self.numeric and name not in self.features:
            return False
        while name not in self.ignore and name not in (self.target, self.id, self.time):
            name, dot, _ = name.rpartition(".")
            if not dot:
                return True
        return False


def resolve(options: dict[str, Any], stored: Spec | None = None, exempt: Collection[str] = ()) -> Spec:
    """The spec with nothing left open. What `options` leave out is as `stored`, or else the default.

    Of the keys in IDENTITY, only the `exempt` ones may contradict what is stored.
    """
    vouch_for(options.get("learner"))
    kept = msgspec.structs.asdict(stored) if stored else {}
    for key, other in _RIVAL_LISTS if stored else ():
        kept[other] = kept[other] - validated({key: options.get(key, ())}, Spec, "pipeline key").named_fields
    if options.get("entities") == []:  # The keys that only they use go with them.
        kept |= {"windows": [], "max_entities": _MAX_ENTITIES}
    counts = {key: _as_counts(options[key]) for key in ("lags", "horizon") if key in options}
    asked = validated(kept | options | counts, Spec, "pipeline key")
    learner = resolve_name(asked.task, asked.learner)
    settings = asked.settings
    if stored and (stored.task, stored.learner) == (asked.task, learner):
        settings = stored.settings | settings
    elif "settings" not in options:
        settings = {}  # Those that are stored are another learner's.
    settings_type = learner_type(asked.task, learner).settings_type
    settings = msgspec.to_builtins(validated(settings, settings_type, f"{learner} setting"))
    spec = msgspec.structs.replace(asked, learner=learner, settings=settings)
    if stored:
        _refuse_conflict(spec, stored, exempt)
    _refuse_contradiction(spec)
    if spec.timezone != "UTC" and spec.timezone not in (zones := zoneinfo.available_timezones()):
        raise unknown_name("timezone", spec.timezone, sorted(zones))
    return spec


def changed_keys(before: Spec, after: Spec) -> list[str]:
    return [key for key in Spec.__struct_fields__ if getattr(before, key) != getattr(after, key)]


def _as_counts(value: Any) -> Any:
    """From a command line a number of rows comes as text, and must not be taken for a duration."""
    if isinstance(value, list | tuple):
        return list(map(_as_counts, value))
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _refuse_contradiction(spec: Spec) -> None:
    transformed = {name for name, rule in spec.features.items() if rule != "ip"}
    for name in sorted((spec.numeric | transformed) & spec.categorical):
        raise ConfigError(f"{name!r} is listed as categorical, and also as a number")
    for name in sorted(spec.text & (spec.numeric | transformed)):
        raise ConfigError(f"{name!r} is listed as text, and also as a number")
    for name in sorted(name for name in spec.text if not spec.is_feature(name)):
        raise ConfigError(f"{name!r} is listed as text, but is ignored or has another role")
    for name in sorted(transformed - spec.declared_fields.keys()):
        raise ConfigError(f"{name!r} is listed under `features`, but is ignored or has another role")
    for label in sorted(spec.alert_rate.keys() & spec.thresholds.keys()):
        raise ConfigError(f"the class {label!r} is under both `alert_rate` and `thresholds`; the first sets its own")
    if sum(spec.alert_rate.values()) >= 1:
        raise ConfigError("the shares under `alert_rate` must add up to less than 1")
    for key, tasks in _ONLY_FOR.items():
        if getattr(spec, key) not in (getattr(Spec(), key), [], set()) and spec.task not in tasks:
            raise ConfigError(f"`{key}` is for {' and '.join(tasks)}, but the task is {spec.task}")
    if spec.text and not getattr(learner_type(spec.task, spec.learner), "reads_terms", False):
        raise ConfigError(f"`text` needs a learner that reads words, `auto` or `boost`, and {spec.learner} does not")
    _check_durations(spec)
    _check_entities(spec)
    if min(spec.row_lags.values(), default=math.inf) < spec.rows_ahead:
        raise ConfigError(f"a forecast {spec.horizon} rows ahead cannot know a lag under {spec.horizon}")
    if spec.label_delay and (spec.horizon or min(spec.row_lags.values(), default=math.inf) <= spec.label_delay):
        raise ConfigError("`label_delay` cannot go with a `horizon`, or with a lag that it would hide")
    if spec.late_labels and spec.label_delay:
        raise ConfigError("`label_delay` imitates late labels, so it cannot go with real ones")
    if spec.late_labels and not spec.id:
        raise ConfigError("late labels need `id`, the field that a row and its label share")
    if spec.calendar and not spec.time:
        raise ConfigError("`calendar` needs a `time` field")
    if spec.time_format is not None:
        check_time_format(spec.time_format)
        if not spec.time:
            raise ConfigError("`time_format` needs a `time` field")


def _check_durations(spec: Spec) -> None:
    listed = spec.lags if isinstance(spec.lags, list) else []
    for key, lengths in (("lags", listed), ("horizon", [spec.horizon]), ("windows", spec.windows)):
        for duration in (length for length in lengths if isinstance(length, str)):
            if not 0 < seconds_in(duration) < math.inf:
                raise ConfigError(f"a duration in `{key}` must be longer than zero, and finite")
            if not spec.time:
                raise ConfigError(f"a duration in `{key}` needs a `time` field")
    if spec.horizon and any(isinstance(lag, str) != isinstance(spec.horizon, str) for lag in listed):
        raise ConfigError("listed `lags` count back from the `horizon`, so both must be rows or both durations")
    if min(spec.dated_lags.values(), default=math.inf) < spec.seconds_ahead:
        raise ConfigError(f"a forecast {spec.horizon} ahead cannot know a lag under {spec.horizon}")


def _check_entities(spec: Spec) -> None:
    if not spec.entities and (spec.windows or spec.max_entities != _MAX_ENTITIES):
        raise ConfigError(f"`{'windows' if spec.windows else 'max_entities'}` needs `entities`")
    for name in spec.entities:
        if name in (spec.target, spec.time):
            role = "target" if name == spec.target else "time"
            raise ConfigError(f"{name!r} is the {role}, so it cannot be one of the `entities`")
        if spec.entities.count(name) > 1:
            raise ConfigError(f"{name!r} is listed twice in `entities`")


def _refuse_conflict(spec: Spec, stored: Spec, exempt: Collection[str]) -> None:
    pairs = [(key, getattr(spec, key), getattr(stored, key)) for key in IDENTITY if key not in exempt]
    # A River model stores only the settings that were given.
    keys = spec.settings | stored.settings if ":" in spec.learner else stored.settings
    pairs += [(f"settings.{key}", spec.settings.get(key), stored.settings.get(key)) for key in keys]
    for key, asked, kept in pairs:
        asked, kept = (msgspec.json.encode(value, order="deterministic").decode() for value in (asked, kept))
        if asked != kept:
            raise ConfigError(
                f"{key} is set to {asked}, but the stored model was trained with {kept}. "
                "Leave the key out to keep that model, or start a new one."
            )
