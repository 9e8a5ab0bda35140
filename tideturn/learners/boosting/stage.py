"""The second stage's arrays: making, growing, storing and describing them."""

from collections import Counter
from typing import Any

import numpy as np

from tideturn.learners.base import Arrays, Floats, Ints, Names, Shape
from tideturn.learners.boosting.booster import booster_state, catch_up, new_booster, resized_booster, restore_booster
from tideturn.learners.boosting.links import new_warp
from tideturn.learners.boosting.mixers import MIXER_STATE, new_mixers
from tideturn.learners.boosting.parts import FIRST_FEATURE, HEADER, N_LINES, SURE, Stage
from tideturn.learners.boosting.refining import FIXED_MEMO, MARK, refine
from tideturn.learners.boosting.table import N_HEADS, new_table, resized_table, restore_table, table_state
from tideturn.learners.boosting.views import (
    N_SOURCES,
    STATISTICS,
    VIEW_STATE,
    new_views,
    resized_views,
    source_features,
)
from tideturn.learners.recency import new_recency, recency_state, resized_recency
from tideturn.learners.scaling import new_scales

_INPUTS_SHOWN = 20
_TABLE_SHARE = 0.5  # Of the memory cap.


class SecondStage:
    """Until it has learned something, it leaves the first stage's answers as they are."""

    def __init__(self, is_regression: bool, n_trees: int, max_bytes: float) -> None:
        self._is_regression, self._max_bytes, self._shape, self._n_terms = is_regression, max_bytes, Shape(), 0
        header = np.zeros(1, HEADER)
        header["is_regression"], header["lead"] = is_regression, -SURE
        learned = np.full(N_LINES, float(is_regression)), new_warp(), new_scales(1), new_recency()
        parts = new_mixers(2, N_HEADS), new_views(), new_table(1, 0), new_booster(n_trees)
        self._stage = Stage(header, *learned, *parts, *_scratch(0, 0))

    @property
    def memo_width(self) -> int:
        return FIXED_MEMO + self._stage.said.size

    def has_marks(self, memos: Floats) -> Any:
        """Whether each memo is one that this stage has written, or is still blank."""
        return (memos[:, 0] == MARK) | ~memos.any(axis=1)

    def reshape(self, shape: Shape) -> None:
        stage, n_features, width = self._stage, len(shape.n_values), 1 if self._is_regression else shape.n_classes
        table, booster = resized_table(stage.table, width, _TABLE_SHARE * self._max_bytes), stage.booster
        if width != stage.said.shape[1] or FIRST_FEATURE + n_features != len(booster.window.origins):
            booster = resized_booster(booster, FIRST_FEATURE + n_features, width, (1 - _TABLE_SHARE) * self._max_bytes)
        parts = stage.mixers, resized_views(stage.views, shape, self._n_terms), table, booster
        self._shape = shape
        self._stage = Stage(*stage[:4], resized_recency(stage.recency, width), *parts, *_scratch(n_features, width))
        self._per_row = self._stage._replace(booster=booster._replace(work=None))

    def run(
        self, rows: Floats, terms: Ints, truths: Floats, weights: Floats, ages: Ints, out: Floats, memos: Floats
    ) -> None:
        if terms.shape[1] > self._n_terms:
            self._n_terms = terms.shape[1]
            self.reshape(self._shape)
        start = 0
        while (start := refine(self._per_row, rows, terms, truths, weights, ages, out, memos, start)) >= 0:
            catch_up(self._stage.booster, FIRST_FEATURE, self._is_regression)

    def describe(self, names: Names) -> dict[str, Any]:
        """Its share of the answer, and the inputs that the trees have lately gained most from."""
        stage, sources = self._stage, [source_features(self._stage.views, source) for source in range(N_SOURCES)]
        inputs = [
            f"target's {statistic} by {' and '.join(names.features[f] for f in features)}" if min(features) >= 0 else ""
            for features in sources
            for statistic in STATISTICS
        ]
        inputs += ["row number", *["other experts' answers"] * (FIRST_FEATURE - len(inputs) - 1), *names.features]
        merits, total = Counter[str](), stage.booster.work.merits.sum()
        for name, merit in zip(inputs, stage.booster.work.merits.tolist(), strict=False):
            merits[name] += merit
        return {
            "second_stage_share": round(0.5 + 0.5 * float(stage.header[0]["lead"]) / SURE, 3),
            "terms": int(np.count_nonzero(stage.table.keys)),
            "tree_inputs": [
                {"input": name, "share_of_gain": round(merit / float(total), 3)}
                for name, merit in merits.most_common(_INPUTS_SHOWN)
                if name and merit > 1e-3 * total
            ],
        }

    def state(self) -> Arrays:
        return self._small_arrays() | table_state(self._stage.table) | booster_state(self._stage.booster)

    def restore(self, arrays: Arrays) -> None:
        for name, array in self._small_arrays().items():
            array[...] = arrays[name]
        restore_table(self._stage.table, arrays)
        restore_booster(self._stage.booster, arrays)

    def _small_arrays(self) -> Arrays:
        stage = self._stage
        return (
            {name: getattr(stage, name) for name in Stage._fields[:4]}
            | recency_state(stage.recency)
            | {name: getattr(stage.mixers, name) for name in MIXER_STATE}
            | {name: getattr(stage.views, name) for name in VIEW_STATE}
        )


def _scratch(n_features: int, width: int) -> tuple[Any, ...]:
    return (
        np.zeros((N_LINES, width)),
        np.zeros(FIRST_FEATURE + n_features, np.float32),
        np.zeros(n_features, np.int64),
        np.zeros((N_HEADS, width)),
        np.zeros((3, width)),
        np.zeros(N_HEADS * width),
        np.zeros((5, N_HEADS)),
    )
