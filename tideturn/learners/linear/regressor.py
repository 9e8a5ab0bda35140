"""Linear regression. docs/learners/linear.md explains our choices."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.base import NO_MEMOS, Arrays, Floats, Ints, Names, Records, RegressionLearner, Shape
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.linear.bounds import bounded, judge_bounds, new_bounds
from tideturn.learners.linear.descent import CURVATURE, ERROR, N_RATES, RATES, SCORE, WEIGHT, descend, score
from tideturn.learners.linear.fitting import (
    MEMORIES,
    POINT,
    fill_point,
    fit_row,
    has_wild_value,
    is_explained,
    new_workspace,
)
from tideturn.learners.linear.inputs import (
    INTERCEPT,
    count_slots,
    encode,
    in_user_units,
    moved_slots,
    origin_and_inverse,
    scaled,
    slot_names,
)
from tideturn.learners.linear.least_squares import (
    COEFFICIENTS,
    COVARIANCES,
    MEANS,
    TARGET,
    new_fits,
    predict,
)
from tideturn.learners.linear.model import (
    LOSS,
    SHARE,
    LinearModel,
    LinearSettings,
    note_experts,
    share_out,
    take,
    take_model,
)
from tideturn.learners.scaling import CLIP, MEAN, REACH, believe, deviation, is_wild, new_scales, present, tamed

EXPERTS = (*(f"{rate} descent" for rate in RATES), "least squares", "recent least squares")
N_EXPERTS = len(EXPERTS)

_WARM_UP = 20  # Rows for which plain least squares answers alone.
_JUDGED_ROWS = 200
_SHARPNESS = 25.0  # An expert whose squared error is a 25th more than the best gets 1/e of its share.
_WORST_LOSS = 100.0  # Times the best. It earns no share, and an expert that has recovered soon gets under it.
_TIGHT_FIT = 0.1  # Its squared error, against the target's variance.
_SUPPORTED_REACHES = 4.0


class LinearRegressorSettings(LinearSettings, frozen=True):
    intercept: Annotated[bool, Meta(description="If false, the fit goes through the origin")] = True
    max_rls_inputs: Annotated[
        int, Meta(ge=0, le=1000, description="Most numbers and categories for least squares; 0 leaves descent alone")
    ] = 96


@inline_kernel
def _judge(standings: Floats, said: Floats, target: float, spread: float) -> None:
    least = np.inf
    for expert in range(N_EXPERTS):
        error = min(abs(said[expert] - target), CLIP * spread)
        standings[LOSS, expert] += (error * error + 1e-200 - standings[LOSS, expert]) * (1 / _JUDGED_ROWS)
        least = min(least, standings[LOSS, expert])
    for expert in range(N_EXPERTS):
        standings[LOSS, expert] = min(standings[LOSS, expert], _WORST_LOSS * least)
    share_out(standings, _SHARPNESS / least)


def _run_rows(
    header: Records,
    terms: Records,
    scales: Floats,
    tables: Floats,
    scratch: Floats,
    standings: Floats,
    target_scales: Floats,
    fits: Floats,
    bounds: Floats,
    work: Floats,
    said: Floats,
    rows: Floats,
    targets: Floats,
    predictions: Floats,
    experts: Floats,
    memos: Floats,
) -> None:
    centred = header[0]["centred"]
    for i in range(len(rows)):
        target, n_rows = targets[i], header[0]["n_rows"]
        encode(terms, scales, rows[i], centred)
        score(terms, tables, scratch)
        origin, inverse = origin_and_inverse(target_scales, 0, centred)
        for rate in range(N_RATES):
            said[rate] = origin + (scratch[SCORE, rate] / inverse if inverse > 0 else 0.0)
        furthest = fill_point(terms, scales, rows[i], n_rows, work[POINT]) if len(fits) else 1.0
        # An answer may lie outside the targets only as a number lies outside its own values. Anything more comes
        # of coefficients that cancel, such as those of two fields that have agreed until now.
        supported = _SUPPORTED_REACHES * furthest * target_scales[REACH, 0] + abs(target_scales[MEAN, 0] - origin)
        for f in range(len(MEMORIES)):
            fitted = predict(fits[f], work[POINT], centred) if len(fits) else said[f]
            said[N_RATES + f] = fitted if abs(fitted - target_scales[MEAN, 0]) <= supported else said[f]
        blended = 0.0
        for expert in range(N_EXPERTS):
            blended += standings[SHARE, expert] * (said[expert] - origin)
        answer = tamed(target_scales[present(target_scales, 0) :], 0, origin + blended)
        # An unusual number is a reason to extrapolate only for a fit that explains nearly all of the target.
        is_tight = standings[LOSS, N_RATES] < _TIGHT_FIT * deviation(target_scales, 0) ** 2
        predictions[i, 0] = bounded(bounds, target_scales, answer, furthest if is_tight else 1.0) if n_rows else np.nan
        note_experts(said, i, target == target, experts, memos)
        if target != target:
            continue
        if len(fits) and is_explained(terms, target_scales, fits[0], target):
            believe(target_scales, 0, target)
        wild = is_wild(target_scales, 0, target) or has_wild_value(scales, rows[i])
        if n_rows >= _WARM_UP and not wild:
            _judge(standings, memos[i] if len(memos) else said, target, deviation(target_scales, 0))
        goal = scaled(target_scales, 0, target, centred)
        for rate in range(N_RATES):
            scratch[ERROR, rate], scratch[CURVATURE, rate] = goal - scratch[SCORE, rate], 1.0
        descend(header, terms, scales, tables, scratch, inverse)
        if fit_row(header, terms, scales, target_scales, fits, work, rows[i], target, wild):
            standings[LOSS].fill(0.0)
        judge_bounds(bounds, target_scales, answer, target)


# Python calls the first, and kernels call the second.
_run, _run_within = entry_kernel(_run_rows), kernel(_run_rows)


@entry_kernel
def _run_each(
    terms: Records,
    scratch: Floats,
    work: Floats,
    said: Floats,
    like: tuple[Floats, Floats, Floats, Floats, Floats, Floats],
    states: Floats,
    slots: Ints,
    rows: Floats,
    targets: Floats,
    predictions: Floats,
    experts: Floats,
    memos: Floats,
) -> None:
    for i in range(len(rows)):
        header, scales, tables, standings, rest = take_model(states[slots[i]], like[0], like[1], like[2])
        target_scales, rest = take(rest, like[3])
        fits, rest = take(rest, like[4])
        bounds = take(rest, like[5])[0]
        model = header, terms, scales, tables, scratch, standings, target_scales, fits, bounds, work, said
        _run_within(*model, rows[i : i + 1], targets[i : i + 1], predictions[i : i + 1], experts, memos[i : i + 1])


class LinearRegressor(LinearModel, RegressionLearner):
    """Least squares and gradient descent that set their own scales and rates. Readable as coefficients.

    `run_experts` gives the prediction of each of `EXPERTS`, which is 0 until something has been learned.
    With too many inputs for least squares, the slow and medium rates answer in its places.
    """

    settings_type = LinearRegressorSettings

    def __init__(self, settings: LinearRegressorSettings) -> None:
        super().__init__(settings, N_EXPERTS, settings.intercept)
        self.standings[SHARE] = np.arange(N_EXPERTS) == N_RATES
        self.target_scales, self.fits, self.bounds = new_scales(1), new_fits(len(MEMORIES), 1), new_bounds()
        self._said = np.zeros(N_EXPERTS)
        self.reshape(self.shape)

    @property
    def memo_width(self) -> int:
        return N_EXPERTS

    @property
    def steady_expert(self) -> int:
        """The one that follows a change of concept, but not the latest few targets."""
        return N_EXPERTS - 1 if len(self.fits) else 0

    def reshape(self, shape: Shape) -> None:
        old_terms, old_fits = self.terms, self.fits
        self._lay_out(shape, 1)
        n_slots = count_slots(self.terms)
        # The memory cap may take slots away again. Fits that were given up then start afresh, so that the size of the
        # state depends on the shape alone.
        self.fits = new_fits(len(MEMORIES), n_slots) if n_slots - 1 <= self.settings.max_rls_inputs else new_fits(0, 0)
        if len(old_fits) and len(self.fits):
            before, after = moved_slots(old_terms, self.terms)
            lines = [np.r_[:COVARIANCES, COVARIANCES + slots][:, None] for slots in (before, after)]
            self.fits[:, lines[1], after] = old_fits[:, lines[0], before]
        self._work = new_workspace(self.fits.shape[2])

    def restore(self, arrays: Arrays) -> None:
        arrays = {"bounds": new_bounds()} | arrays  # Format 1 has none.
        # A stored model may have given up its fits for good, at an earlier shape that had more slots.
        super().restore(arrays if len(arrays["fits"]) else arrays | {"fits": self.fits})

    def run_experts(self, rows: Floats, targets: Floats, predictions: Floats, experts: Floats, memos: Floats) -> None:
        model = self.header, self.terms, self.scales, self.tables, self.scratch, self.standings, self.target_scales
        _run(*model, self.fits, self.bounds, self._work, self._said, rows, targets, predictions, experts, memos)

    def run_each(self, states: Floats, slots: Ints, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        like = self.scales, self.tables, self.standings, self.target_scales, self.fits, self.bounds
        shared = self.terms, self.scratch, self._work, self._said
        _run_each(*shared, like, states, slots, rows, truths, outputs, NO_MEMOS, memos)

    def describe(self, names: Names) -> dict[str, Any]:
        centred, shares = self.settings.intercept, self.standings[SHARE].copy()
        origin, inverse = origin_and_inverse(self.target_scales, 0, centred)
        descended = in_user_units(self.tables[WEIGHT], self.terms, self.scales, centred) / (inverse or np.inf)
        descended[INTERCEPT] += origin
        fitted = self.fits[:, COEFFICIENTS].T.copy()
        if not len(self.fits):
            shares[: len(MEMORIES)] += shares[N_RATES:]
            shares, fitted = shares[:N_RATES], descended[:, :0]
        elif centred:
            means = self.fits[:, MEANS].T
            fitted[INTERCEPT] = means[TARGET] - (fitted * means).sum(axis=0)
        coefficients = np.nan_to_num(np.hstack([descended, fitted]) @ shares).tolist()
        return {
            "intercept": coefficients[INTERCEPT],
            "coefficients": [
                {"term": term, "coefficient": coefficients[slot]}
                for slot, term in slot_names(self.terms, names).items()
            ],
            "experts": [{"expert": e, "share": share} for e, share in zip(EXPERTS, shares.tolist(), strict=False)],
        }

    def state(self) -> Arrays:
        return super().state() | {"target_scales": self.target_scales, "fits": self.fits, "bounds": self.bounds}
