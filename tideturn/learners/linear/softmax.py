"""Softmax regression. docs/learners/linear.md explains our choices."""

from typing import Any

import numpy as np

from tideturn.learners.arithmetic import exp_of_negative, log_of_positive
from tideturn.learners.base import NO_MEMOS, UNLABELLED, ClassLearner, Floats, Ints, Names, Records, Shape
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.linear.descent import CURVATURE, ERROR, N_RATES, RATES, SCORE, WEIGHT, descend, score
from tideturn.learners.linear.inputs import INTERCEPT, encode, in_user_units, observe_row, slot_names
from tideturn.learners.linear.model import LOSS, SHARE, LinearModel, LinearSettings, note_experts, share_out, take_model

_LEAST_CHANCE = 1e-6  # Bounds what one row can cost a rate.
_FADING = 0.01  # Of the rates' losses, per unit of loss: an easy stream, or a rare class, is judged over more rows.
_SURPRISE_CURVATURE = 0.1


@inline_kernel
def _softmax(scratch: Floats, n_classes: int) -> None:
    """Turn each rate's scores into probabilities."""
    for rate in range(N_RATES):
        top, total = -np.inf, 0.0
        for c in range(n_classes):
            top = max(top, scratch[SCORE, c * N_RATES + rate])
        for c in range(n_classes):
            gap = scratch[SCORE, c * N_RATES + rate] - top
            scratch[SCORE, c * N_RATES + rate] = odds = exp_of_negative(max(gap, -50.0))
            total += odds
        for c in range(n_classes):
            scratch[SCORE, c * N_RATES + rate] *= 1.0 / total


@inline_kernel
def _judge(standings: Floats, said: Floats, label: int) -> None:
    least = np.inf
    for rate in range(N_RATES):
        loss = -log_of_positive(max(said[label * N_RATES + rate], _LEAST_CHANCE))
        standings[LOSS, rate] += loss
        least = min(least, loss)
    for rate in range(N_RATES):
        standings[LOSS, rate] *= 1.0 - _FADING * least
    share_out(standings, 1.0)


def _run_rows(
    header: Records,
    terms: Records,
    scales: Floats,
    tables: Floats,
    scratch: Floats,
    standings: Floats,
    rows: Floats,
    labels: Ints,
    probabilities: Floats,
    experts: Floats,
    memos: Floats,
) -> None:
    n_classes = probabilities.shape[1]
    for i in range(len(rows)):
        label = labels[i]
        encode(terms, scales, rows[i], header[0]["centred"])
        score(terms, tables, scratch)
        _softmax(scratch, n_classes)
        for c in range(n_classes):
            blended = 0.0
            for rate in range(N_RATES):
                unit = c * N_RATES + rate
                chance = scratch[SCORE, unit]
                blended += standings[SHARE, rate] * chance
                error = (1.0 if c == label else 0.0) - chance
                # The loss is flat where the model is sure and wrong, so its own curvature would allow any leap.
                scratch[CURVATURE, unit] = max(chance * (1.0 - chance), _SURPRISE_CURVATURE * abs(error))
                scratch[ERROR, unit] = error
            probabilities[i, c] = blended
        note_experts(scratch[SCORE], i, label != UNLABELLED, experts, memos)
        if label != UNLABELLED:
            _judge(standings, memos[i] if len(memos) else scratch[SCORE], label)
            descend(header, terms, scales, tables, scratch, 1.0)
            observe_row(terms, scales, rows[i])


# Python calls the first, and kernels call the second.
_run, _run_within = entry_kernel(_run_rows), kernel(_run_rows)


@entry_kernel
def _run_each(
    terms: Records,
    scratch: Floats,
    like: tuple[Floats, Floats, Floats],
    states: Floats,
    slots: Ints,
    rows: Floats,
    labels: Ints,
    probabilities: Floats,
    experts: Floats,
    memos: Floats,
) -> None:
    for i in range(len(rows)):
        header, scales, tables, standings, _ = take_model(states[slots[i]], *like)
        model = header, terms, scales, tables, scratch, standings
        _run_within(*model, rows[i : i + 1], labels[i : i + 1], probabilities[i : i + 1], experts, memos[i : i + 1])


class SoftmaxClassifier(LinearModel, ClassLearner):
    """Softmax regression that sets its own scales and rates. Calibrated, and readable as coefficients.

    `run_experts` gives each rate's probabilities, as [row, class * N_RATES + rate].
    """

    settings_type = LinearSettings

    def __init__(self, settings: LinearSettings) -> None:
        super().__init__(settings, N_RATES, centred=True)

    @property
    def memo_width(self) -> int:
        return self.shape.n_classes * N_RATES

    def reshape(self, shape: Shape) -> None:
        n_known = self.shape.n_classes
        self._lay_out(shape, shape.n_classes)
        if n_known:
            # A class that took this long to appear is rare. The fast rate bets that it has come to stay.
            intercepts = self.tables[WEIGHT, INTERCEPT].reshape(-1, N_RATES)
            intercepts[n_known:, :-1] = intercepts[:n_known, :-1].max(axis=0) - np.log1p(self.header["n_rows"][0])

    def run_experts(self, rows: Floats, labels: Ints, probabilities: Floats, experts: Floats, memos: Floats) -> None:
        model = self.header, self.terms, self.scales, self.tables, self.scratch, self.standings
        _run(*model, rows, labels, probabilities, experts, memos)

    def run_each(self, states: Floats, slots: Ints, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        like = self.scales, self.tables, self.standings
        _run_each(self.terms, self.scratch, like, states, slots, rows, truths, outputs, NO_MEMOS, memos)

    def describe(self, names: Names) -> dict[str, Any]:
        """Each class's log-odds against the first class."""
        n_classes, shares = self.shape.n_classes, self.standings[SHARE]
        weights = self.tables[WEIGHT].reshape(self.tables.shape[1], n_classes, N_RATES) @ shares
        coefficients = in_user_units(weights - weights[:, :1], self.terms, self.scales, centred=True)
        terms = {INTERCEPT: "(intercept)"} | slot_names(self.terms, names)
        return {
            "reference_class": names.classes[0] if n_classes else None,
            "coefficients": [
                {"class": names.classes[c], "term": term, "coefficient": float(coefficients[slot, c])}
                for c in range(1, n_classes)
                for slot, term in terms.items()
            ],
            "experts": [{"expert": f"{r} descent", "share": s} for r, s in zip(RATES, shares.tolist(), strict=True)],
        }
