"""Features that depend on earlier rows: running scalings, lags, and entities' histories."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tideturn.learners.base import UNLABELLED, Arrays, Floats, Ints, Records
from tideturn.pipeline.features.dated_series import Durations, Holder, fill_dated_lags, fill_in_dated_targets
from tideturn.pipeline.features.entities import EntityFeatures
from tideturn.pipeline.features.rows import Rows, Use
from tideturn.pipeline.features.scalings import KINDS, new_scalings, scale_rows
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.features.series import fill_in_targets, fill_lags, new_series, resized_series
from tideturn.pipeline.spec import Spec


class Transforms:
    """For a pipeline whose rows are one series.

    Scaled fields and lags are declared, so a schema has them from the start. Entities' columns come with `follow`.
    """

    def __init__(self, spec: Spec, schema: Schema) -> None:
        self._spec, self._schema = spec, schema
        self.rules: list[tuple[int, str]] = [
            (schema.features.index(name), rule)
            for name, rule in sorted(spec.features.items())
            if isinstance(rule, str) and rule in KINDS
        ]
        self._scalings, self._scales = new_scalings(self.rules)
        lags = [(schema.features.index(name), lag - spec.rows_ahead) for name, lag in spec.row_lags.items()]
        self._lags = np.array(lags, np.int64).reshape(-1, 2)
        self._series = new_series(self._lags[:, 1].max(initial=1))
        self._is_series, self._is_dated = bool(spec.lags or spec.holds_rows), spec.is_dated
        columns = np.array([schema.features.index(name) for name in spec.dated_lags], np.int64)
        seconds = np.array(list(spec.dated_lags.values()), np.float64)
        self._durations, self.dated_series = Durations(columns, seconds, spec.seconds_ahead, spec.label_delay), b""
        self._entities, self._n_columns = [EntityFeatures(field, spec, schema, {}) for field in spec.entities], -1
        self.active = bool(self.rules or self._entities) or self._is_series

    @property
    def has_new_columns(self) -> bool:
        """Whether `follow` has anything to do."""
        return bool(self._entities) and self._n_columns != len(self._schema.features)

    def follow(self, values: Mapping[str, Any]) -> None:
        """To be called at first, and when the schema has grown by a row with these values. It may grow further."""
        for entity in self._entities:
            entity.follow(values)
        self._n_columns = len(self._schema.features)

    def apply(self, rows: Rows, use: Use) -> Rows:
        """The features are changed in place."""
        self._add_histories(rows, use)
        if self.rules:
            self._scale(rows.features, use)
        if not self._is_series:
            return rows
        return self._with_lags(rows, self._series[None], [self], np.zeros(len(rows.labels), np.int64), use)

    def fill_in(self, truths: Rows, positions: Ints) -> None:
        """Note the labels of earlier rows, which have come late."""
        self._fill_in(truths, positions, self._series[None], [self], np.zeros(len(positions), np.int64))

    def roll_back(self, earlier: "Transforms") -> None:
        """The scalings go back, since a learner depends on them. Series and histories really happened, and stay."""
        n_earlier = len(earlier.rules)
        self._scalings[:n_earlier], self._scales[:, :n_earlier] = earlier._scalings, earlier._scales

    def warnings(self) -> list[str]:
        return [warning for entity in self._entities for warning in entity.warnings()]

    def state(self) -> Arrays:
        arrays: Arrays = {"scalings": self._scalings, "scales": self._scales, "series": self._series}
        arrays |= {"dated_series": np.frombuffer(self.dated_series, np.uint8)} if self._is_dated else {}
        return arrays | {name: array for entity in self._entities for name, array in entity.state().items()}

    def restore(self, arrays: Arrays) -> None:
        """Scalings are only ever appended: that of a retired field stays, with nothing to do."""
        kinds = dict(zip(KINDS.values(), KINDS, strict=True))
        stored = [(feature, kinds[kind]) for feature, kind in arrays["scalings"][["feature", "kind"]].tolist()]
        self.rules = list(dict.fromkeys([*stored, *self.rules]))
        self._scalings, self._scales = extended_scalings(arrays["scalings"], arrays["scales"], self.rules)
        self._series = resized_series(arrays["series"], self._series)
        self.dated_series = arrays["dated_series"].tobytes() if self._is_dated and "dated_series" in arrays else b""
        self._entities = [EntityFeatures(field, self._spec, self._schema, arrays) for field in self._spec.entities]
        self.follow({})

    def _add_histories(self, rows: Rows, use: Use) -> None:
        for column, entity in enumerate(self._entities):
            assert rows.entities is not None
            entity.fill(rows, rows.entities[:, column], use is not Use.QUERY)

    def _scale(self, features: Floats, use: Use) -> None:
        slots = np.zeros(len(features), np.int64)
        scale_rows(self._scalings[None], self._scales[None], slots, features, use is Use.LEARN)

    def _with_lags(self, rows: Rows, table: Floats, holders: Sequence[Holder], slots: Ints, use: Use) -> Rows:
        """Each series has a line of the table, and a holder for its targets by time."""
        positions, latest = np.empty(len(slots), np.int64), np.empty(len(slots))
        features, targets, advance = rows.features, self._targets(rows), use is not Use.QUERY
        fill_lags(table, slots, self._lags, features, targets, advance, bool(self._spec.horizon), positions, latest)
        if self._is_dated:
            assert rows.times is not None
            found = fill_dated_lags(holders, slots, self._durations, rows.times, positions, targets, advance, features)
            rows = rows._replace(origins=found[0], expired=found[1])
        return rows._replace(positions=positions, latest=latest)

    def _fill_in(self, truths: Rows, positions: Ints, table: Floats, holders: Sequence[Holder], slots: Ints) -> None:
        fill_in_targets(table, slots, positions, targets := self._targets(truths))
        if len(self._durations.lags):
            fill_in_dated_targets(holders, slots, positions, targets)

    def _targets(self, rows: Rows) -> Floats:
        if self._schema.has_numeric_target:
            return rows.targets
        return np.where(rows.labels == UNLABELLED, np.nan, rows.labels + 1)


def extended_scalings(scalings: Records, scales: Floats, rules: Sequence[tuple[int, str]]) -> tuple[Records, Floats]:
    """With new ones for the rules that they lack."""
    added, added_scales = new_scalings(rules[len(scalings) :])
    return np.concatenate([scalings, added]), np.concatenate([scales, added_scales], axis=1)
