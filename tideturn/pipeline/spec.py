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
from tideturn.pipeline.input.times import TimeReader, check_time_format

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
}

# These say what is predicted, for whom and by which learner, so no model outlives a change to them. All other keys
# are policy, which may change while the model is kept.
IDENTITY = ("task", "target", "horizon", "label_delay", "group_by", "learner")
FREE_ON_LOADING = ("target",)  # A model from a file may be used on data that has another name for it.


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
    lags: Annotated[int, Meta(ge=0, le=1000)] | list[Annotated[int, Meta(ge=1, le=1_000_000)]] = 0
    horizon: Annotated[int, Meta(ge=0, le=100_000)] = 0
    label_delay: Annotated[int, Meta(ge=0, le=1_000_000)] = 0
    class_weights: dict[str, Annotated[float, Meta(ge=1e-9, le=1e9)]] = {}
    thresholds: dict[str, Annotated[float, Meta(gt=0, le=1)]] = {}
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
        return {*self.roles, *listed, *self.features, *filter(None, [self.group_by, self.weight])}

    @property
    def nested_names(self) -> list[str]:
        """The fields that readers must find by name, and that may lie inside an object."""
        return [name for name in (*self.roles, *self.features, self.group_by or "", self.weight or "") if "." in name]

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
        return self.has_calendar or (bool(self.time) and self.task == "clustering")

    def cell_makers(self) -> CellMakers:
        return CellMakers(self.missing_values, self.decimal)

    def time_reader(self) -> TimeReader:
        return TimeReader(self.timezone, self.time_format, self.cell_makers())

    @property
    def lag_fields(self) -> dict[str, int]:
        """Each lag's feature, and how many rows before the predicted one it looks."""
        nearest = max(1, self.horizon)
        lags = self.lags if isinstance(self.lags, list) else range(nearest, nearest + self.lags)
        return {f"{self.target or 'y'}:lag{lag}": lag for lag in lags}

    @property
    def declared_fields(self) -> dict[str, bool]:
        """The features that exist before any row, and whether each is categorical."""
        numeric = {*self.numeric, *(name for name, rule in self.features.items() if rule != "ip")}
        lags = dict.fromkeys(self.lag_fields, self.task == "classification")
        return {name: name in self.categorical for name in numeric | self.categorical if self.is_feature(name)} | lags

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
    # A field that the options give one type leaves the stored list of the other.
    for key, other in (("numeric", "categorical"), ("categorical", "numeric")) if stored else ():
        kept[other] = kept[other] - validated({key: options.get(key, ())}, Spec, "pipeline key").named_fields
    asked = validated(kept | options, Spec, "pipeline key")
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
    for key, tasks in _ONLY_FOR.items():
        if getattr(spec, key) and spec.task not in tasks:
            raise ConfigError(f"`{key}` is for {' and '.join(tasks)}, but the task is {spec.task}")
    if min(spec.lag_fields.values(), default=spec.horizon) < spec.horizon:
        raise ConfigError(f"a forecast {spec.horizon} rows ahead cannot know a lag under {spec.horizon}")
    if spec.label_delay and (spec.horizon or min(spec.lag_fields.values(), default=math.inf) <= spec.label_delay):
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
