"""An absurd value does no lasting harm to a transform or to the regression scores."""

import numpy as np
import pytest
from sklearn import metrics

from tideturn import Classifier, Regressor

rules = pytest.mark.parametrize("rule", ["zscore", "range"])


def later_accuracy(rule, disturb):
    rows = np.random.default_rng(0).normal(size=(4000, 2))
    labels = (rows.sum(axis=1) > 0).astype(int)
    disturb(rows[:, 0])
    return Classifier("linear", features={"0": rule}).partial_fit(rows, labels).report()["recent"]["accuracy"]


@rules
@pytest.mark.parametrize("size", [1e3, 1e30, -1e100])
@pytest.mark.parametrize("rows", [[0], [1], [2], [7], [1000], [1, 2], list(range(1000, 1030))])
def test_a_transform_outlives_outliers(rule, rows, size):
    assert later_accuracy(rule, lambda field: field.put(rows, size)) > 0.97


@rules
@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_a_transform_finds_a_new_unit(rule, factor):
    assert later_accuracy(rule, lambda field: np.multiply(field[1000:], factor, out=field[1000:])) > 0.96


@pytest.mark.parametrize("row", [0, 1, 2, 500])
def test_after_an_absurd_target_errors_still_add_up_and_the_mean_recovers(row):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 1))
    targets, model = 20 + 3 * rows[:, 0] + rng.normal(size=3000), Regressor("linear")
    targets[row] = 1e30
    before = model.partial_fit(rows[:2000], targets[:2000]).report()
    errors, after = model.test_then_train(rows[2000:], targets[2000:]) - targets[2000:], model.report()
    assert after["capped_errors"] == 1
    assert 2999 * after["mae"] - 1999 * before["mae"] == pytest.approx(np.abs(errors).sum())
    assert 2999 * after["rmse"] ** 2 - 1999 * before["rmse"] ** 2 == pytest.approx(np.square(errors).sum(), rel=0.1)
    usual = np.abs(targets[2000:] - 20).mean()
    assert (2999 * after["mean_mae"] - 1999 * before["mean_mae"]) / 1000 == pytest.approx(usual, rel=0.02)


def test_scores_of_a_heavy_tailed_target_equal_scikit_learns():
    rng = np.random.default_rng(0)
    targets, model = rng.lognormal(0, 3, 5000) * np.repeat([1, 100], 2500), Regressor("linear")
    predictions, report = model.test_then_train(rng.normal(size=(5000, 1)), targets)[1:], model.report()
    assert report["capped_errors"] == 0
    assert report["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets[1:], predictions))
    assert report["recent"]["r2"] == pytest.approx(metrics.r2_score(targets[-1000:], predictions[-1000:]))
