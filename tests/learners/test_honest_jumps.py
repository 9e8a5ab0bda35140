"""The guards against wild values cost little where targets really do jump or grow, and they bound early answers."""

import numpy as np
import pandas as pd
import pytest

from tideturn import Regressor

N_ROWS = 3000
regressors = pytest.mark.parametrize("name", ["linear", "auto", "boost"])


def plane():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(N_ROWS, 2)), columns=["a", "b"])
    return frame, (2 * frame["a"] - frame["b"]).to_numpy() + rng.normal(0, 0.1, N_ROWS)


def errors(name, rows, targets, **options):
    return np.abs(Regressor(name, **options).test_then_train(rows, targets) - targets)


@regressors
@pytest.mark.parametrize("states", [(0, 1), ("off", "on")])
def test_a_switch_between_far_levels_is_learned_at_its_first_use_and_not_forgotten(name, states):
    (frame, targets), is_on = plane(), np.arange(N_ROWS) // 700 % 2
    frame["switch"] = np.take(states, is_on)
    missed = errors(name, frame, targets + 1000 * is_on)
    assert np.flatnonzero(missed > 100).tolist() == [700, 701]
    assert missed[1400:].mean() < 0.15


@regressors
def test_two_far_targets_that_agree_are_followed(name):
    frame, targets = plane()
    missed = errors(name, frame, targets + 1000 * (np.arange(N_ROWS) >= 2000))
    assert np.flatnonzero(missed > 100).tolist() == [2000, 2001]


@regressors
def test_a_repeated_error_code_is_not_followed(name):
    frame, targets = plane()
    targets[2000:2004] = -9999
    assert np.abs(Regressor(name).test_then_train(frame, targets)[1:]).max() < 20


@regressors
def test_steady_growth_is_followed_although_labels_are_late(name):
    sizes = 1.03 ** np.arange(1000)
    targets = 5 * sizes * np.random.default_rng(0).normal(1, 0.01, 1000)
    assert (errors(name, sizes[:, None], targets, label_delay=100) / targets)[400:].mean() < 0.03


def test_a_fit_of_fewer_rows_than_fields_is_not_extended():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        targets = rng.lognormal(13, 0.5, 30)
        predictions = Regressor("linear").test_then_train(rng.lognormal(size=(30, 20)), targets)[1:]
        assert np.abs(predictions - targets.mean()).max() < 2 * np.ptp(targets)
