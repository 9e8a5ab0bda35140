"""No field or target, however odd, may throw a prediction far off or do lasting harm. This holds for every learner."""

import functools

import numpy as np
import pandas as pd
import pytest

from tideturn import Classifier, Regressor
from tideturn.learners.registry import LEARNERS

N_ROWS, CHANGE, LATER = 5000, 1200, slice(4000, None)


def stream():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(15, 5, N_ROWS), "b": rng.normal(size=N_ROWS), "c": rng.random(N_ROWS)})
    frame["kind"] = rng.choice(["x", "y", "z"], N_ROWS)
    return frame, (50 + 2 * frame["a"] - 6 * frame["b"] + 8 * (frame["kind"] == "x")).to_numpy() + rng.normal(
        0, 2, N_ROWS
    )


def put(name, rows, value):
    def disturb(frame):
        if name not in frame:
            frame[name] = 0.0
        frame.loc[frame.index[rows], name] = value

    return disturb


def rescale(name, factor, shift=0.0):
    return lambda frame: put(name, slice(CHANGE, None), frame[name][CHANGE:] * factor + shift)(frame)


def all_of(*disturbances):
    return lambda frame: [disturb(frame) for disturb in disturbances]


def twin(frame):
    """It agrees with another field almost exactly, until it does not."""
    frame["twin"] = np.where(frame.index < CHANGE, frame["a"] + 1e-4 * frame["c"][::-1].to_numpy(), frame["a"][::-1])


def rare_categories(frame):
    frame["shop"] = [f"s{row}" if row % 97 == 0 else "early" if row < 50 else "usual" for row in range(N_ROWS)]


def times(frame):
    """Seasons last long enough for a fading memory to lose the others, and then come back."""
    frame["at"] = pd.date_range("2023-11-20", periods=N_ROWS, freq="2h").strftime("%Y-%m-%dT%H:%M:%S")


FIELDS = {
    "constant": put("still", slice(None), 7.0),
    "constant but for a spike": put("still", [CHANGE], 1e100),
    "constant but for a residue": all_of(put("c", slice(CHANGE), 0.0), put("c", [40], 5.6e-17)),
    "late": put("b", slice(CHANGE), np.nan),
    "late and spiked at once": all_of(put("b", slice(CHANGE), np.nan), put("b", [CHANGE], 1e30)),
    **{f"spike at row {row}": put("a", [row], 1e100) for row in (0, 1, 2, 5, CHANGE)},
    "small spikes": put("a", [3, 30, 300, CHANGE], [1e4, -1e4, 1e3, 1e5]),
    "two early spikes": put("a", [1, 2], [1e30, 1e50]),
    "regular spikes": put("a", slice(7, 3000, 50), -1e30),
    "burst": put("a", slice(CHANGE, CHANGE + 40), 1e30),
    **{f"times {factor:g}": rescale("a", factor) for factor in (1e-9, 1e-2, 1e3, 1e30)},
    "centred, times 0.001": rescale("b", 1e-3),
    "centred, times 1000": rescale("b", 1e3),
    "shifted": rescale("a", 1, 1e9),
    "twin": twin,
    "rare categories": rare_categories,
    "month ends": times,
}
TARGET_SPIKES = [
    *(([row], 1e100) for row in (0, 1, 2, 3, 8, CHANGE)),
    ([0], -1e9),
    ([15], 1e5),
    ([CHANGE], -1e4),
    ([CHANGE, CHANGE + 1], 1e30),
    (list(range(7, 3000, 100)), 1e30),
]
regressors = pytest.mark.parametrize("name", LEARNERS["regression"])


def disturbed(case):
    frame, targets = stream()
    if case:
        FIELDS[case](frame)
    return frame, targets, {"time": "at"} if "at" in frame else {}


def later_error(predictions, targets):
    return np.abs(predictions - targets)[LATER].mean()


@functools.cache
def usual_error(name, delay=0):
    frame, targets = stream()
    return later_error(Regressor(name, label_delay=delay).test_then_train(frame, targets), targets)


def assert_near_the_targets(predictions, targets, spans=1):
    span = spans * np.ptp(targets)
    assert targets.min() - span < predictions.min() and predictions.max() < targets.max() + span


@regressors
@pytest.mark.parametrize("delay", [0, 100])
@pytest.mark.parametrize("case", FIELDS)
def test_an_odd_field_neither_throws_a_regressor_nor_harms_it_for_long(name, case, delay):
    frame, targets, options = disturbed(case)
    predictions = Regressor(name, label_delay=delay, **options).test_then_train(frame, targets)
    # Some of these values fall short of wild, at up to 50 deviations, and so a true slope is rightly extended to them.
    assert_near_the_targets(predictions[delay + 1 :], targets, spans=4 if case == "centred, times 1000" else 1)
    assert later_error(predictions, targets) < 1.25 * usual_error(name, delay)


@regressors
@pytest.mark.parametrize(("rows", "size"), TARGET_SPIKES, ids=lambda v: f"{v[:2]}" if isinstance(v, list) else None)
def test_a_spiked_target_neither_throws_a_regressor_nor_harms_it_for_long(name, rows, size):
    frame, targets = stream()
    spiked = targets.copy()
    spiked[rows] = size
    predictions = Regressor(name).test_then_train(frame, spiked)
    # A first target is all that there is to go by until the second.
    assert_near_the_targets(predictions[2 if rows == [0] else 1 :], targets)
    assert later_error(predictions, targets) < 1.25 * usual_error(name)


@regressors
@pytest.mark.parametrize(("factor", "shift"), [(1, 300), (1, 1e9), (1e3, 0), (1e30, 0), (1e-3, 0), (1e-12, 0)])
def test_a_target_with_a_new_level_or_unit_is_learned_again(name, factor, shift):
    frame, targets = stream()
    moved = np.r_[targets[:CHANGE], targets[CHANGE:] * factor + shift]
    predictions = Regressor(name).test_then_train(frame, moved)
    assert_near_the_targets(predictions[1:], moved)
    errors = np.abs(predictions - moved) / factor
    assert errors[CHANGE + 300 : CHANGE + 600].mean() < targets.std()
    assert errors[LATER].mean() < 1.25 * usual_error(name)


@functools.cache
def later_accuracy(name, case=None):
    frame, targets, options = disturbed(case)
    labels, model = (targets > np.median(targets)).astype(int), Classifier(name, **options)
    predictions = model.test_then_train(frame, labels)
    assert model.predict_proba(frame).sum(axis=1) == pytest.approx(1)
    return (predictions == labels)[LATER].mean()


@pytest.mark.parametrize("name", LEARNERS["classification"])
@pytest.mark.parametrize("case", FIELDS)
def test_an_odd_field_does_a_classifier_no_lasting_harm(name, case):
    assert later_accuracy(name, case) > later_accuracy(name) - 0.07
