"""Features that depend on earlier rows: running scalings and lags."""

from collections.abc import Sequence

import numpy as np

from tideturn.learners.base import UNLABELLED, Arrays, Floats, Ints, Records
from tideturn.pipeline.features.rows import Rows, Use
from tideturn.pipeline.features.scalings import KINDS, new_scalings, scale_rows
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.features.series import fill_in_targets, fill_lags, new_series, resized_series
from tideturn.pipeline.spec import Spec


class Transforms:
    """For a pipeline whose rows are one series. Its fields are declared, so a schema has them from the start."""

    def __init__(self, spec: Spec, schema: Schema) -> None:
        self._spec, self._schema = spec, schema
        self.rules: list[tuple[int, str]] = [
            (schema.features.index(name), rule)
            for name, rule in sorted(spec.features.items())
            if isinstance(rule, str) and rule in KINDS
        ]
        self._scalings, self._scales = new_scalings(self.rules)
        lags = [(schema.features.index(name), lag - spec.horizon) for name, lag in spec.lag_fields.items()]
        self._lags = np.array(lags, np.int64).reshape(-1, 2)
        self._series = new_series(self._lags[:, 1].max(initial=1))
        self._is_series = bool(lags or spec.holds_rows)
        self.active = bool(self.rules) or self._is_series

    def apply(self, rows: Rows, use: Use) -> Rows:
        """The features are changed in place."""
        if self.rules:
            self._scale(rows.features, use)
        if not self._is_series:
            return rows
        return self._with_lags(rows, self._series[None], np.zeros(len(rows.labels), np.int64), use)

    def fill_in(self, truths: Rows, positions: Ints) -> None:
        """Note the labels of earlier rows, which have come late."""
        fill_in_targets(self._series[None], np.zeros(len(positions), np.int64), positions, self._targets(truths))

    def roll_back(self, earlier: "Transforms") -> None:
        """The scalings go back, since a learner depends on them. The series is what has really happened, and stays."""
        n_earlier = len(earlier.rules)
        self._scalings[:n_earlier], self._scales[:, :n_earlier] = earlier._scalings, earlier._scales

    def state(self) -> Arrays:
        return {"scalings": self._scalings, "scales": self._scales, "series": self._series}

    def restore(self, arrays: Arrays) -> None:
        """Scalings are only ever appended: that of a retired field stays, with nothing to do."""
        kinds = dict(zip(KINDS.values(), KINDS, strict=True))
        stored = [(feature, kinds[kind]) for feature, kind in arrays["scalings"][["feature", "kind"]].tolist()]
        self.rules = list(dict.fromkeys([*stored, *self.rules]))
        self._scalings, self._scales = extended_scalings(arrays["scalings"], arrays["scales"], self.rules)
        self._series = resized_series(arrays["series"], self._series)

    def _scale(self, features: Floats, use: Use) -> None:
        slots = np.zeros(len(features), np.int64)
        scale_rows(self._scalings[None], self._scales[None], slots, features, use is Use.LEARN)

    def _with_lags(self, rows: Rows, table: Floats, slots: Ints, use: Use) -> Rows:
        positions, latest = np.empty(len(slots), np.int64), np.empty(len(slots))
        switches = use is not Use.QUERY, bool(self._spec.horizon)
        fill_lags(table, slots, self._lags, rows.features, self._targets(rows), *switches, positions, latest)
        return rows._replace(positions=positions, latest=latest)

    def _targets(self, rows: Rows) -> Floats:
        if self._schema.has_numeric_target:
            return rows.targets
        return np.where(rows.labels == UNLABELLED, np.nan, rows.labels + 1)


def extended_scalings(scalings: Records, scales: Floats, rules: Sequence[tuple[int, str]]) -> tuple[Records, Floats]:
    """With new ones for the rules that they lack."""
    added, added_scales = new_scalings(rules[len(scalings) :])
    return np.concatenate([scalings, added]), np.concatenate([scales, added_scales], axis=1)
