"""Where the linear, compact and default regressors must hold back, and where they must not."""

import numpy as np
import pandas as pd
import pytest

from tideturn import Regressor

pytestmark = pytest.mark.parametrize("name", ["auto", "boost", "linear", "compact"])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.mark.parametrize("delay", [0, 100])
def test_a_season_that_begins_after_a_long_one_does_not_throw_the_load(name, delay):
    times = pd.date_range("2016-02-25", "2016-06-05", freq="h").repeat(10)
    zones = np.arange(len(times)) % 10
    load = 2000 * (1 + zones) * (1 + 0.2 * np.sin(times.hour.to_numpy() * np.pi / 12) + 0.02 * normal(len(times)))
    frame = pd.DataFrame({"at": times.strftime("%Y-%m-%d %H:%M:%S"), "zone": [f"z{zone}" for zone in zones]})
    predictions = Regressor(name, time="at", label_delay=delay).test_then_train(frame, load)
    assert np.abs(predictions - load)[1000:].max() < 0.3 * load.max()


def test_a_rounding_residue_in_a_field_of_zeros_gives_it_no_slope(name):
    rng = np.random.default_rng(0)
    rain = np.where((rng.random(3000) < 0.2) & (np.arange(3000) >= 300), rng.gamma(2, 2, 3000), 0)
    rain[40], warmth = 0.1 + 0.2 - 0.3, rng.normal(15, 5, 3000)
    sales = 100 + 3 * warmth - 8 * rain + rng.normal(0, 2, 3000)
    predictions = Regressor(name).test_then_train(np.c_[warmth, rain], sales)
    assert np.abs(predictions[1:]).max() < 1.5 * sales.max()
    assert np.abs(predictions - sales)[1000:].mean() < 1.9


@pytest.mark.parametrize(
    "field", [np.arange(1.0, 5000), 1.01 ** np.arange(5000), 1.3 ** np.arange(400), 2.0 ** np.arange(100)]
)
def test_growth_with_a_field_is_followed(name, field):
    targets = 3 * field
    assert Regressor(name).test_then_train(field[:, None], targets)[20:] == pytest.approx(targets[20:], rel=0.02)


def test_exponential_growth_with_time_is_followed(name):
    targets = 1.005 ** np.arange(5000)
    predictions = Regressor(name).test_then_train(np.arange(5000.0)[:, None], targets)
    assert predictions[1000:] == pytest.approx(targets[1000:], rel=0.03)


def test_a_true_slope_is_extended_well_beyond_the_values_seen(name):
    field = np.random.default_rng(0).random(1000) * 100
    model = Regressor(name).partial_fit(field[:, None], 2 * field + normal(1000))
    assert model.predict_one({0: 250}) == pytest.approx(500, rel=0.03)
    assert 1500 < model.predict_one({0: 1000}) < 2100  # The descending experts stop at 8 deviations.


def test_a_heavy_tailed_field_keeps_its_slope(name):
    field, noise = np.exp(2 * normal(5000, 1)), normal(5000)
    targets = 2 * field[:, 0] + noise
    assert np.abs(Regressor(name).test_then_train(field, targets) - targets)[1000:].mean() < 1.1 * np.abs(noise).mean()


def test_a_heavy_tailed_target_keeps_most_of_its_mean(name):
    targets = np.exp(1.5 * normal(10_000))
    ratio = Regressor(name).test_then_train(normal(10_000, 2), targets)[1000:].mean() / targets[1000:].mean()
    assert (0.9 if name == "linear" else 0.65) < ratio < 1.1


def test_a_new_category_with_far_larger_targets_is_learned(name):
    is_large = (np.random.default_rng(0).random(4000) < 0.02) & (np.arange(4000) > 500)
    targets = np.where(is_large, 1e5, 10) + normal(4000)
    predictions = Regressor(name).test_then_train(pd.DataFrame({"buyer": np.where(is_large, "mill", "home")}), targets)
    assert np.abs(predictions - targets)[2000:].mean() < 5


@pytest.mark.parametrize("length", [4, 10, 100])
def test_a_burst_of_wild_targets_is_dropped_at_the_first_sound_one(name, length):
    rows = normal(3000, 2)
    targets = 20 + rows @ [3, 1] + 0.3 * normal(3000)
    spoiled = np.r_[targets[:1000], np.full(length, 1e30), targets[1000 + length :]]
    errors = np.abs(Regressor(name).test_then_train(rows, spoiled) - targets)[1001 + length :]
    assert errors.max() < np.ptp(targets) and errors[300:].mean() < 0.28


@pytest.mark.parametrize("level", [0, 5])
def test_a_spike_in_a_constant_target_is_ignored(name, level):
    targets = np.full(500, float(level))
    targets[100] = 1e30
    assert Regressor(name).test_then_train(normal(500, 2), targets)[1:] == pytest.approx(level, abs=1e-6)


def lurching(rng, n_rows):
    """Stretches of any length, level and spread, from 1e-300 to 1e100, with gaps."""
    parts = []
    for length in rng.choice([1, 2, 5, 9, 15, 60, 300], n_rows // 10):
        level, spread = rng.choice([0, 1e-300, 1e-17, 1, -7, 1e9, 1e30, -1e99], 2)
        parts.append(level + spread * rng.uniform(-1, 1, length) if rng.random() < 0.9 else np.full(length, np.nan))
    return np.concatenate(parts)[:n_rows]


@pytest.mark.parametrize("delay", [0, 7])
def test_whatever_came_before_predictions_are_finite_and_a_sound_stream_is_learned(name, delay):
    rows = normal(8000, 2)
    targets = 20 + rows @ [3, 1] + 0.3 * normal(8000)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        chaos = np.column_stack([lurching(rng, 1500) for _ in range(3)])
        chaos[0, 2] = 1
        model = Regressor(name, label_delay=delay)
        predictions = model.test_then_train(np.r_[chaos[:, :2], rows], np.r_[chaos[:, 2], targets])
        assert np.isfinite(predictions[delay + 1 :]).all()
        assert model.report()["recent"]["mae"] < 0.35, seed
