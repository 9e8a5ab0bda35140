"""Regressors keep to a floor or a ceiling that the targets have shown, and leave it when the targets do."""

import numpy as np
import pandas as pd
import pytest

from tideturn import Regressor

EXTRAPOLATING = pytest.mark.parametrize("name", ["linear", "compact"])


def houses(n_rows):
    """Effects that multiply, so that the best sum of effects is negative for the smallest houses."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_rows, 4))
    return rows, 400_000 * np.exp(0.3 * rows.sum(axis=1) + 0.1 * rng.normal(size=n_rows))


def test_the_blend_gives_no_negative_load_where_zones_of_very_different_sizes_take_turns():
    rng, hours = np.random.default_rng(0), np.arange(12_000) // 6
    zones = rng.integers(6, size=12_000)
    loads = 3.0**zones * (1 + 0.4 * np.sin(hours / 4)) * rng.normal(1, 0.05, 12_000)
    rows = [{"zone": f"z{zone}", "hour": float(hour % 24)} for zone, hour in zip(zones, hours, strict=True)]
    assert Regressor(label_delay=100).test_then_train(rows, loads)[400:].min() > 0


@pytest.mark.parametrize("name", ["linear", "compact", "knn"])
@pytest.mark.parametrize("delay", [0, 100])
@pytest.mark.parametrize(("sign", "shift"), [(1, 0), (-1, 0), (1, 5e6)])
def test_a_skewed_target_is_not_predicted_beyond_its_short_side(name, delay, sign, shift):
    rows, prices = houses(8000)
    rows[5000, 0] = -30  # A slip of the keyboard, which is not far enough out to be wild.
    predictions = Regressor(name, label_delay=delay).test_then_train(rows, sign * prices + shift)
    assert (sign * (predictions - shift))[1000:].min() > 0.99 * prices.min()


def test_a_loose_fit_is_not_extended_to_a_new_sign_by_an_unusual_number():
    rows, prices = houses(300)
    model = Regressor("linear").partial_fit(rows, 400_000 + 20_000 * rows[:, 0] + 0.1 * prices[::-1])
    assert model.predict([[-30, 0, 0, 0]])[0] > 0


@EXTRAPOLATING
def test_counts_by_category_are_not_negative(name):
    rng = np.random.default_rng(0)
    shop, hour = rng.integers(8, size=6000), rng.integers(24, size=6000)
    frame = pd.DataFrame({"shop": [f"s{n}" for n in shop], "hour": [f"h{n}" for n in hour]})
    counts = rng.poisson(2.0**shop * np.maximum(hour - 6, 0))
    assert Regressor(name).test_then_train(frame, counts)[1000:].min() >= 0


@EXTRAPOLATING
def test_a_share_stays_between_0_and_100(name):
    rows = np.random.default_rng(0).normal(size=(5000, 2))
    predictions = Regressor(name).test_then_train(rows, np.clip(50 + rows @ [40, 20], 0, 100))
    assert predictions[500:].min() >= 0 and predictions[500:].max() <= 100


@EXTRAPOLATING
@pytest.mark.parametrize("row", [1, 2000])
def test_a_wild_target_does_not_become_the_floor(name, row):
    rows, prices = houses(6000)
    prices[row] = -1e12
    assert Regressor(name).test_then_train(rows, prices)[3000:].min() > 0


@EXTRAPOLATING
@pytest.mark.parametrize("noise", [0, 2, 20])
def test_a_trend_is_followed_through_zero_with_late_labels(name, noise):
    times = np.arange(8000.0)
    trend = 2000 - 0.5 * times
    targets = trend + noise * np.random.default_rng(0).normal(size=len(times))
    predictions = Regressor(name, label_delay=500).test_then_train(times[:, None], targets)
    # Keeping to the lowest known target would be 250 too high.
    assert np.abs(predictions - trend)[3000:].max() < 50


@EXTRAPOLATING
def test_a_floor_that_has_held_gives_way_to_the_targets(name):
    rows, prices = houses(4000)
    model = Regressor(name).partial_fit(rows, prices)
    assert model.predict([[-3, -3, -3, -3]]) == prices.min()
    later = np.random.default_rng(1).normal(size=(3000, 4))
    model.partial_fit(later, 100_000 * later.sum(axis=1) - np.linspace(0, 1e6, 3000).clip(max=5e5))
    assert model.predict([[-3, -3, -3, -3]]) == pytest.approx(-1.7e6, rel=0.05)


@EXTRAPOLATING
@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_sound_slope_is_extended_below_zero(name, noise):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        field = rng.integers(10, 21, 3000)
        model = Regressor(name).partial_fit(field[:, None], 3.0 * field + noise * rng.normal(size=3000))
        assert model.predict_one({0: -5}) == pytest.approx(-15, abs=3)
