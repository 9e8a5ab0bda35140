"""The default model of a key. docs/learners/compact.md describes the method."""

import functools
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.base import NO_MEMOS, Arrays, Floats, Ints, Names, RegressionLearner, Settings, Shape, resized
from tideturn.learners.compact.effects import (
    EFFECT,
    FIRST_SCALING,
    N_EFFECT_LINES,
    N_FIELD_COLUMNS,
    SCALING,
    new_effect_terms,
)
from tideturn.learners.compact.ranges import DEVIATIONS_PER_REACH, MEAN, N_STATISTICS, REACH
from tideturn.learners.compact.steps import MEMO_WIDTH, SUMMARY_SIZE, SYSTEM, Layout, Model, carried_share, run_row
from tideturn.learners.compiling import entry_kernel
from tideturn.learners.linear.bounds import new_bounds
from tideturn.learners.linear.inputs import count_slots, moved_slots, slot_names
from tideturn.learners.linear.least_squares import COEFFICIENTS, COVARIANCES, MEANS, TARGET, new_fits
from tideturn.learners.linear.model import WIDE_HEADER, take
from tideturn.learners.scaling import COUNT, new_scales


class CompactSettings(Settings, frozen=True):
    max_rls_inputs: Annotated[
        int, Meta(ge=0, le=1000, description="Most numbers for least squares; the rest are learned like categories")
    ] = 16
    max_categories: Annotated[
        int, Meta(ge=1, le=10**7, description="Most categories of all fields together, at 24 bytes each")
    ] = 4096


@entry_kernel
def _run(layout: Layout, model: Model, rows: Floats, targets: Floats, predictions: Floats, memos: Floats) -> None:
    for i in range(len(rows)):
        predictions[i, 0] = run_row(layout, model, rows[i], targets[i], memos, i)


@entry_kernel
def _run_each(
    layout: Layout,
    like: Model,
    states: Floats,
    slots: Ints,
    rows: Floats,
    targets: Floats,
    predictions: Floats,
    memos: Floats,
) -> None:
    for i in range(len(rows)):
        target_scales, rest = take(states[slots[i]], like.target_scales)
        ranges, rest = take(rest, like.ranges)
        fit, rest = take(rest, like.fit)
        effects, rest = take(rest, like.effects)
        fields, rest = take(rest, like.fields)
        bounds, summary = take(rest, like.bounds)
        model = Model(target_scales, ranges, fit, effects, fields, bounds, summary)
        predictions[i, 0] = run_row(layout, model, rows[i], targets[i], memos, i)


@functools.lru_cache(maxsize=64)
def _plan(n_values: tuple[int, ...], settings: CompactSettings) -> Layout:
    """Many models pass through the same shapes. Each must copy the scratch arrays, which are the last three."""
    is_number = np.array(n_values, np.int64) == 0
    numbers, places = np.flatnonzero(is_number), is_number.cumsum() - 1
    others = np.flatnonzero(~is_number | (places >= settings.max_rls_inputs))
    terms = new_effect_terms(tuple(n_values[feature] for feature in others), settings.max_categories)
    header, n_slots = np.zeros(1, WIDE_HEADER), 1 + min(len(numbers), settings.max_rls_inputs)
    header["centred"] = True
    work = np.zeros((SYSTEM + n_slots, n_slots))
    return Layout(header, numbers, others, places[others], terms, np.zeros(len(others)), work)


class CompactRegressor(RegressionLearner):
    """Least squares on the numbers, which categories shift or scale. It takes a kilobyte or two."""

    settings_type = CompactSettings
    has_fixed_size = True

    def __init__(self, settings: CompactSettings) -> None:
        super().__init__(settings)
        self.layout = self._new_layout(self.shape)
        self.model = Model(
            target_scales=new_scales(1),
            ranges=np.zeros((0, N_STATISTICS)),
            fit=new_fits(1, 1)[0],
            effects=np.zeros((N_EFFECT_LINES, 0)),
            fields=np.zeros((0, N_FIELD_COLUMNS)),
            bounds=new_bounds(),
            summary=np.zeros(SUMMARY_SIZE),
        )

    @property
    def memo_width(self) -> int:
        return MEMO_WIDTH

    def reshape(self, shape: Shape) -> None:
        old, layout = self.model, self._new_layout(shape)
        effects, n_slots = np.zeros((N_EFFECT_LINES, count_slots(layout.terms))), layout.work.shape[1]
        if old.effects.size:
            before, after = moved_slots(self.layout.terms[1:], layout.terms[1:])
            effects[:, after] = old.effects[:, before]
        ranges, fields = resized(old.ranges, len(layout.numbers)), resized(old.fields, len(layout.others))
        fit = resized(old.fit, COVARIANCES + n_slots, n_slots)
        self.shape, self.layout = shape, layout
        self.model = Model(old.target_scales, ranges, fit, effects, fields, old.bounds, old.summary)

    def run(self, rows: Floats, targets: Floats, predictions: Floats) -> None:
        self.run_late(rows, targets, predictions, NO_MEMOS)

    def run_late(self, rows: Floats, truths: Floats, outputs: Floats, memos: Floats) -> None:
        _run(self.layout, self.model, rows, truths, outputs, memos)

    def run_each(self, states: Floats, slots: Ints, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        _run_each(self.layout, self.model, states, slots, rows, truths, outputs, memos)

    def describe(self, names: Names) -> dict[str, Any]:
        layout, model, fit = self.layout, self.model, self.model.fit
        intercept = fit[MEANS, TARGET] - fit[COEFFICIENTS, 1:] @ fit[MEANS, 1:]
        slopes, effects = dict(zip(layout.numbers, fit[COEFFICIENTS, 1:], strict=False)), []
        for field, (feature, term) in enumerate(zip(layout.others, layout.terms[1:], strict=True)):
            if term["n_codes"]:
                own = Names([names.features[feature]], [names.categories[feature]], ())
                scaling = float(FIRST_SCALING + model.fields[field, SCALING])
                for slot, label in slot_names(layout.terms[field : field + 2], own).items():
                    effects.append({"term": label, "effect": float(model.effects[EFFECT, slot]), "scaling": scaling})
            else:
                stats = model.ranges[layout.places[field]]
                slopes[feature] = model.effects[EFFECT, term["first"]] * DEVIATIONS_PER_REACH / (stats[REACH] or np.inf)
                intercept -= slopes[feature] * stats[MEAN]
        return {
            "intercept": float(np.nan_to_num(intercept)),
            "coefficients": [
                {"term": names.features[feature], "coefficient": float(np.nan_to_num(slope))}
                for feature, slope in slopes.items()
            ],
            "effects": effects,
            "carried_share_of_last_error": carried_share(model.summary, model.target_scales[COUNT, 0]),
        }

    def state(self) -> Arrays:
        return self.model._asdict()

    def restore(self, arrays: Arrays) -> None:
        for name, array in self.state().items():
            array[...] = arrays[name]

    def _new_layout(self, shape: Shape) -> Layout:
        plan = _plan(shape.n_values, self.settings)
        return plan._replace(terms=plan.terms.copy(), levers=plan.levers.copy(), work=plan.work.copy())
