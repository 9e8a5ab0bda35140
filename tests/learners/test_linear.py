"""Softmax and linear regression, against worked examples and scikit-learn."""

import numpy as np
import pytest
from sklearn import linear_model, metrics

from tests.kit import run_learner, shaped_learner
from tideturn import Classifier, Regressor
from tideturn.learners.base import NO_MEMOS, UNLABELLED, Shape
from tideturn.learners.linear.model import SHARE

X, Y = [[7], [3], [4], [6], [10], [9]], [276, 43, 82, 136, 417, 269]


def fitted(rows, targets, **settings):
    """The intercept, then the coefficients."""
    model = Regressor("linear", **settings).partial_fit(rows, targets).describe()["model"]
    return [model["intercept"], *(each["coefficient"] for each in model["coefficients"])]


def log_odds(rows, labels, **settings):
    model = Classifier("linear", **settings).partial_fit(rows, labels).describe()["model"]
    sign = 1 if model["reference_class"] == 0 else -1
    return [sign * each["coefficient"] for each in model["coefficients"]]


def plane(n_rows, noise=0.5):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_rows, 4)) * [1, 2, 0.5, 1] + [5, 0, -3, 0]
    return rows, rows @ [2, -1, 1, 0] + 40 + noise * rng.normal(size=n_rows)


def logistic(n_rows):
    rows, scores = plane(n_rows, noise=0)
    return rows, (np.random.default_rng(1).logistic(size=n_rows) < scores - 47).astype(int)


def test_the_worked_examples():
    assert fitted([[1], [10], [100], [200]], [25, 250, 2500, 5000]) == pytest.approx([0, 25], abs=1e-5)
    assert fitted(X, Y) == pytest.approx([-116.2267, 49.24], abs=1e-4)
    assert fitted(X, Y, intercept=False) == pytest.approx([0, 33.6632], abs=1e-4)


@pytest.mark.parametrize("penalty", [1, 100, 2000])
def test_the_penalised_example_whose_intercept_is_free(penalty):
    for name, slope in (("l2", 1846.5 / (37.5 + penalty)), ("l1", max(0, 1846.5 - penalty) / 37.5)):
        assert fitted(X, Y, **{name: penalty / len(Y)}) == pytest.approx([np.mean(Y) - 6.5 * slope, slope])


@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.1, 0), (0, 0.1), (0.05, 0.2)])
def test_least_squares_equals_scikit_learns_on_correlated_inputs(l1, l2):
    rows, targets = plane(20)
    rows[:, 1] += rows[:, 0]
    net = linear_model.ElasticNet(alpha=l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-12) if l1 + l2 else None
    oracle = (net or linear_model.LinearRegression()).fit(rows, targets)
    assert fitted(rows, targets, l1=l1, l2=l2) == pytest.approx([oracle.intercept_, *oracle.coef_], abs=1e-4)


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(("l1", "l2"), [(1e-9, 0), (0.1, 0), (0, 0.3)])
def test_descent_alone_nears_the_penalised_optimum(l1, l2, batch_size):
    rows, targets = plane(30_000)
    oracle = linear_model.ElasticNet(alpha=l1 + l2, l1_ratio=l1 / (l1 + l2)).fit(rows, targets)
    found = fitted(rows, targets, l1=l1, l2=l2, batch_size=batch_size, max_rls_inputs=0)
    assert found[1:] == pytest.approx(oracle.coef_, abs=0.12)
    assert found[0] == pytest.approx(oracle.intercept_, abs=0.6)


def test_descent_alone_goes_through_the_origin():
    rows, targets = plane(20_000, noise=0.01)
    assert fitted(rows, targets - 40, intercept=False, max_rls_inputs=0) == pytest.approx([0, 2, -1, 1, 0], abs=0.05)


@pytest.mark.parametrize("position", [0, 3, 100])
def test_least_squares_outlives_a_wild_value_among_the_first(position):
    rows, targets = plane(3000, noise=0)
    rows[position, 0], targets[position + 2] = 1e12, -1e12
    assert fitted(rows, targets) == pytest.approx([40, 2, -1, 1, 0], abs=1e-3)


def test_the_described_coefficients_give_the_prediction_as_categories_arrive():
    rows, _ = plane(2000)
    targets = 3 * rows[:, 0] + 0.5 * rows[:, 3]
    records = [{"kind": f"k{i % (2 + i // 100)}", "x": x} for i, x in enumerate(rows[:, 0].tolist())]
    model = Regressor("linear").partial_fit(records, targets + [9 * (r["kind"] == "k1") for r in records])
    described = model.describe()["model"]
    terms = {each["term"]: each["coefficient"] for each in described["coefficients"]}
    assert terms["kind = k1"] - terms["kind = k0"] == pytest.approx(9, abs=0.2)
    expected = described["intercept"] + terms["kind = k1"] + 4.5 * terms["x"]
    assert model.predict_one({"kind": "k1", "x": 4.5}) == pytest.approx(expected)


def test_softmax_finds_the_true_log_odds_in_the_users_units():
    found = log_odds(*logistic(40_000))
    assert found[1:] == pytest.approx([2, -1, 1, 0], abs=0.2)
    assert found[0] == pytest.approx(-7, abs=0.8)


def test_a_strong_l1_leaves_softmax_only_its_intercept():
    rows, _ = logistic(20_000)
    labels = (rows[:, 0] > 6).astype(int)
    assert log_odds(rows, labels, l1=1.0)[1:] == [0] * 4
    chances = run_learner(shaped_learner("linear", [0] * 4, 2, l1=1.0), rows, labels)
    assert chances[:, 1].mean() == pytest.approx(labels.mean(), abs=0.01)


def test_a_mini_batch_changes_the_weights_only_when_it_is_full():
    rows, labels = logistic(10)
    learner = shaped_learner("linear", [0] * 4, 2, batch_size=9)
    chances = run_learner(learner, rows, labels)[:, 0]
    assert chances[:9] == pytest.approx(0.5) and chances[9] != pytest.approx(0.5)


def test_probabilities_are_calibrated_at_two_positives_in_a_thousand():
    rng = np.random.default_rng(5)
    labels = (rng.random(200_000) < 0.002).astype(int)
    rows = rng.normal(size=(len(labels), 8)) + labels[:, None]
    learner = shaped_learner("linear", [0] * 8, 2)
    chances, labels, rows = run_learner(learner, rows, labels)[50_000:, 1], labels[50_000:], rows[50_000:]
    for band in (chances < 0.1, chances >= 0.1):
        assert chances[band].sum() == pytest.approx(labels[band].sum(), rel=0.2)
    best = metrics.average_precision_score(labels, rows.sum(axis=1))
    assert metrics.average_precision_score(labels, chances) > 0.85 * best


def test_a_reversed_concept_is_relearned_within_a_few_hundred_rows():
    rows, _ = logistic(20_400)
    labels = (rows[:, 0] > 5) ^ (np.arange(len(rows)) >= 20_000)
    assert (Classifier("linear").test_then_train(rows, labels) == labels)[-200:].mean() > 0.9


def test_the_experts_blend_into_the_answer():
    rows, labels = logistic(500)
    learner = shaped_learner("linear", [0] * 4, 2)
    run_learner(learner, rows, labels)
    chances, experts = np.empty((500, 2)), np.empty((500, learner.memo_width))
    learner.run_experts(rows, np.full(500, UNLABELLED), chances, experts, NO_MEMOS)
    assert experts.reshape(500, 2, -1) @ learner.standings[SHARE] == pytest.approx(chances)


def test_under_late_labels_a_rate_is_judged_by_what_it_said_at_the_time():
    # Labels come in runs, which the fast rate could follow only if they came at once.
    labels = np.repeat(np.random.default_rng(0).integers(2, size=400), 50)
    rows = np.random.default_rng(1).normal(size=(len(labels), 2))
    prompt, late = (Classifier("linear", label_delay=delay).partial_fit(rows, labels) for delay in (0, 500))
    assert prompt.describe()["model"]["experts"][-1]["share"] > 0.99
    assert late.describe()["model"]["experts"][-1]["share"] < 0.01


def test_at_the_memory_cap_the_oldest_categories_keep_their_weights():
    learner, codes = shaped_learner("linear", [4], 2, max_megabytes=0.01), np.tile([1, 2], 50)
    run_learner(learner, codes[:, None], codes - 1)
    learner.reshape(Shape((256, 256), 2))
    assert learner.tables.nbytes <= 10_000
    assert run_learner(learner, [[1, 255], [2, 255]], [UNLABELLED] * 2).diagonal().min() > 0.8
