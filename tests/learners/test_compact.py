"""The compact regressor, against scikit-learn, known concepts and the default regressor."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model

from tests.learners.test_extremes import lurching
from tideturn import Regressor
from tideturn.learners.base import Shape
from tideturn.learners.registry import create_learner


def shaped(*n_values, **settings):
    learner = create_learner("regression", "compact", settings)
    learner.reshape(Shape(n_values))
    return learner


def run(learner, rows, targets):
    predictions = np.zeros((len(rows), 1))
    learner.run(np.ascontiguousarray(rows, np.float64), np.ascontiguousarray(targets, np.float64), predictions)
    return predictions[:, 0]


def size(*n_values):
    return sum(array.nbytes for array in shaped(*n_values).state().values())


def described(rows, targets, **settings):
    return Regressor("compact", **settings).partial_fit(rows, targets).describe()["model"]


def coefficients(model):
    return [model["intercept"], *(each["coefficient"] for each in model["coefficients"])]


def plane(n_rows, n_numbers, noise, seed=0):
    rng = np.random.default_rng(seed)
    rows, slopes = rng.normal(size=(n_rows, n_numbers)) + 3, rng.normal(size=n_numbers)
    return rows, 10 + rows @ slopes + noise * rng.normal(size=n_rows), slopes


def test_the_state_is_small_and_grows_linearly():
    assert size(*[0] * 5) <= 1040 and size(0, 0, 0, 32, 0, 0, 8, 8) < 2500
    assert size(*[0] * 300) - size(*[0] * 200) == size(*[0] * 200) - size(*[0] * 100) < 11_000


def test_on_numbers_it_equals_scikit_learns_ridge_with_a_penalty_for_what_is_unexplained():
    rows, targets, _ = plane(60, 4, noise=0.5)
    unexplained, spreads = 1 - linear_model.LinearRegression().fit(rows, targets).score(rows, targets), rows.std(axis=0)
    oracle = linear_model.Ridge(alpha=10 * unexplained).fit(rows / spreads, targets)
    assert coefficients(described(rows, targets)) == pytest.approx([oracle.intercept_, *oracle.coef_ / spreads])


@pytest.mark.parametrize("n_numbers", [1, 3, 5])
def test_an_exact_concept_is_learned_from_a_handful_of_rows(n_numbers):
    rows, targets, _ = plane(100, n_numbers, noise=0)
    errors = np.abs(Regressor("compact").test_then_train(rows, targets) - targets)
    assert errors[2 * n_numbers + 3 :].max() < 1e-6


def test_errors_that_the_first_rows_have_corrected_are_not_carried():
    model = Regressor("compact").partial_fit([[1], [10], [100], [200]], [25, 250, 2500, 5000])
    assert model.predict_one({0: 40}) == pytest.approx(1000)


def test_numbers_beyond_least_squares_get_their_slopes():
    rows, targets, slopes = plane(3000, 6, noise=0.05)
    assert coefficients(described(rows, targets, max_rls_inputs=2)) == pytest.approx([10, *slopes], abs=0.15)


@pytest.mark.parametrize("n_numbers", [4, 24])
def test_a_change_of_concept_is_followed(n_numbers):
    (rows, before, _), slopes = plane(4000, n_numbers, noise=0.1), plane(1, n_numbers, noise=0, seed=1)[2]
    noise = 0.1 * np.random.default_rng(2).normal(size=4000)
    targets = np.r_[before[:2000], (10 + (rows - 3) @ slopes + noise)[2000:]]
    errors = np.abs(Regressor("compact").test_then_train(rows, targets) - targets)
    assert errors[2100:2300].mean() < 0.12 if n_numbers == 4 else errors[3000:].mean() < 0.2


@pytest.mark.parametrize("scaling", [0, 1])
def test_a_field_learns_whether_it_shifts_or_scales_and_an_idle_one_is_shrunk(scaling):
    rng = np.random.default_rng(0)
    x, (kinds, idle) = rng.uniform(5, 15, 2000), rng.integers(5, size=(2, 2000))
    targets = x + (kinds - 2) * (0.2 * x if scaling else 2) + 0.1 * rng.normal(size=2000)
    frame = pd.DataFrame({"x": x, "kind": [f"k{k}" for k in kinds], "idle": [f"i{k}" for k in idle]})
    model = Regressor("compact")
    assert np.abs(model.test_then_train(frame, targets) - targets)[1000:].mean() < 0.1
    effects = {each["term"]: each for each in model.describe()["model"]["effects"]}
    assert effects["kind = k0"]["scaling"] == pytest.approx(scaling, abs=0.05)
    assert np.ptp([effects[f"idle = i{k}"]["effect"] for k in range(5)]) < 0.05


def test_the_last_error_is_carried_only_as_far_as_it_lasts_until_the_label():
    rng, targets = np.random.default_rng(0), np.zeros(3000)
    for row in range(1, 3000):
        targets[row] = 0.8 * targets[row - 1] + rng.normal()
    models = [Regressor("compact", label_delay=d).partial_fit(rng.random((3000, 1)), targets) for d in (0, 50)]
    prompt, late = (model.describe()["model"]["carried_share_of_last_error"] for model in models)
    assert prompt > 0.6 and late < 0.2


def test_a_larger_shape_keeps_every_prediction():
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(size=500), rng.integers(4, size=500), rng.normal(size=500), rng.integers(4, size=500)]
    learner, unlabelled = shaped(0, 4, 0, 4, max_rls_inputs=1), np.full(500, np.nan)
    run(learner, rows, rows @ [1, 2, 3, 4])
    before = run(learner, rows, unlabelled)
    learner.reshape(Shape((0, 8, 0, 16, 0, 4)))
    assert run(learner, np.c_[rows, unlabelled, unlabelled], unlabelled) == pytest.approx(before)


@pytest.mark.parametrize("seed", range(40))
def test_with_categories_whatever_came_before_a_sound_stream_is_learned(seed):
    rng, learner = np.random.default_rng(seed), shaped(0, 0, 8, max_rls_inputs=1)
    chaos = np.column_stack([lurching(rng, 1500) for _ in range(3)])
    if seed % 2:
        chaos[:, 2] = chaos.ravel()[2:1502].copy()  # Three series in turn, which no restart can separate.
    chaos[0, 2] = 1
    assert np.isfinite(run(learner, np.c_[chaos[:, :2], rng.integers(8, size=1500)], chaos[:, 2])[1:]).all()
    rows = np.c_[rng.normal(size=(8000, 2)), rng.integers(8, size=8000)]
    targets = 20 + rows @ [3, 1, 1] + 0.3 * rng.normal(size=8000)
    assert np.abs(run(learner, rows, targets) - targets)[7000:].mean() < 0.35


def test_on_daily_and_weekly_cycles_it_is_as_accurate_as_the_default():
    rng, times = np.random.default_rng(0), pd.date_range("2024-03-04", periods=1000, freq="h")
    frame, errors = pd.DataFrame({"at": times.strftime("%Y-%m-%d %H:%M:%S")}), {"compact": 0, "auto": 0}
    for _ in range(5):
        daily = 1 + 0.5 * np.sin(times.hour.to_numpy() * np.pi / 12 + rng.uniform(0, 6))
        load = daily * np.where(times.day_of_week >= 5, rng.uniform(0.5, 1.5), 1) + 0.1 * rng.normal(size=1000)
        for name in errors:
            model = Regressor(name, time="at", lags=[1, 24, 168])
            errors[name] += np.abs(model.test_then_train(frame, load) - load)[1:].mean()
    assert errors["compact"] < errors["auto"]


@pytest.mark.parametrize("seed", range(5))
def test_the_slope_of_a_rare_flag_beyond_least_squares_does_not_grow_while_the_flag_is_off(seed):
    rng = np.random.default_rng(seed)
    size, flag = rng.normal(size=6000), (rng.random(6000) < 0.02) & (np.arange(6000) < 3000)
    prices = 100 + 10 * size + 50 * flag + 5 * rng.standard_t(2, 6000)
    model, rows = Regressor("compact", max_rls_inputs=1), np.c_[size, flag]
    model.partial_fit(rows[:3000], prices[:3000])
    for first in range(3000, 6000, 100):
        model.partial_fit(rows[first : first + 100], prices[first : first + 100])
        without, with_flag = model.predict([[0, 0], [0, 1]])
        assert 25 < with_flag - without < 75
