import numpy as np
import pandas as pd
import pytest

from tests.kit import Driver, messy_stream
from tideturn import Regressor
from tideturn.pipeline.state import state_bytes


def friedman(n_rows, n_features=10):
    rng = np.random.default_rng(7)
    x = rng.random((n_rows, n_features))
    signal = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return x, signal + rng.normal(size=n_rows)


def recent_mae(rows, targets, learner="auto", **options):
    return Regressor(learner, **options).partial_fit(rows, targets).report()["recent"]["mae"]


def weights(model):
    return {each["expert"]: each["weight"] for each in model.describe()["model"]["experts"]}


def test_on_a_curved_surface_it_beats_its_parts():
    stream = friedman(4000)
    assert recent_mae(*stream) < 0.9 * min(recent_mae(*stream, learner) for learner in ("knn", "linear"))


def test_on_a_plane_it_is_close_to_the_noise():
    rng = np.random.default_rng(0)
    rows, noise = rng.normal(size=(3000, 6)), rng.normal(size=3000)
    predictions = Regressor().test_then_train(rows, rows @ np.arange(6) + noise)
    assert np.abs(predictions - rows @ np.arange(6) - noise)[1000:].mean() < 1.03 * np.abs(noise[1000:]).mean()


def test_a_random_walk_puts_the_weight_on_the_last_value():
    rng = np.random.default_rng(1)
    model = Regressor().partial_fit(rng.normal(size=(3000, 3)), rng.normal(size=3000).cumsum())
    shown, report = weights(model), model.report()
    assert shown["last value"] + shown["curves + last error"] > 0.7
    assert sum(shown.values()) == pytest.approx(1, abs=0.01)
    assert report["mae"] < 1.05 * report["last_value_mae"]


def test_late_targets_take_the_weight_off_the_last_value():
    rng, level = np.random.default_rng(2), np.zeros(5000)
    for row in range(1, len(level)):
        level[row] = 0.95 * level[row - 1] + rng.normal()
    model = Regressor(label_delay=100).partial_fit(rng.normal(size=(5000, 2)), level)
    assert model.report()["mae"] < 0.92 * model.report()["last_value_mae"]


def test_with_late_targets_splits_and_saving_change_no_bit():
    records, options = messy_stream(1, 1500, "regression"), {"task": "regression", "label_delay": 40}
    split = Driver(**options)
    for first in range(0, len(records), 137):
        split.send(records[first : first + 137]).save_and_load()
    whole = Driver(**options).send(records)
    assert split.predictions == whole.predictions
    assert split.fingerprint() == whole.fingerprint()


@pytest.mark.parametrize("row", [0, 1, 2, 30, 1000])
def test_a_wild_target_is_soon_forgotten(row):
    rows, targets = friedman(2500)
    spoiled = targets.copy()
    spoiled[row] = 1e12
    errors = np.abs(Regressor().test_then_train(rows, spoiled) - targets)
    assert errors[row + 500 :].mean() < 1.6


def test_a_jump_in_level_is_followed_within_a_few_rows():
    rows, targets = friedman(2100)
    targets[2000:] += 1000
    assert np.abs(Regressor().test_then_train(rows, targets) - targets)[2030:].mean() < 20


@pytest.mark.parametrize(("horizon", "lags"), [(1, [1, 24, 168]), (24, [24, 48, 168])])
def test_a_forecast_beats_the_same_time_last_week(horizon, lags):
    times = pd.date_range("2025-03-03", periods=168 * 12, freq="h")
    shape = np.sin(times.hour.to_numpy() * np.pi / 12) * np.where(times.day_of_week < 5, 30, 10)
    load = 100 + shape + 3 * np.random.default_rng(3).normal(size=len(times))
    frame = pd.DataFrame({"at": times.strftime("%Y-%m-%dT%H:%M:%S")})
    forecasts = Regressor(time="at", lags=lags, horizon=horizon).test_then_train(frame, load)
    start = 168 * 4
    ours, last_week = forecasts[start - horizon : -horizon], load[start - 168 : -168]
    assert np.abs(ours - load[start:]).mean() < 0.9 * np.abs(last_week - load[start:]).mean()


def test_a_young_model_is_small():
    assert state_bytes(Regressor().partial_fit(*friedman(10)).__getstate__()) < 150_000
