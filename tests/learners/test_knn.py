import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from tests.kit import run_learner, shaped_learner
from tideturn import Classifier, Regressor
from tideturn.learners.base import UNLABELLED
from tideturn.learners.neighbours.selecting import least, make_keys, new_keys

PLAIN = {"distance": "euclidean", "scale": False, "short_memories": False, "equal_votes": True}


@pytest.mark.parametrize(("k", "expected"), [(1, "high"), (3, "low")])
def test_the_worked_example(k, expected):
    people = [(69, 3), (66, 57), (49, 79), (49, 17), (58, 26), (44, 71)]
    model = Classifier("knn", k=k, **PLAIN).partial_fit(people, ["low"] * 4 + ["high"] * 2)
    assert model.predict([(57, 37)])[0] == expected


@pytest.mark.parametrize("n", [1, 5, 64, 65, 122, 123, 1000, 2048])
@pytest.mark.parametrize("n_distinct", [1, 7, 1000])
def test_selection_equals_a_stable_sort(n, n_distinct):
    distances, k = np.random.default_rng(n).integers(n_distinct, size=n).astype(np.float32), min(n, 16)
    scratch, found = new_keys(n), np.zeros(17, np.int32)
    make_keys(distances, 2047, scratch)
    least(scratch, n, k, found)
    assert (found[:k] & 2047).tolist() == np.argsort(distances, kind="stable")[:k].tolist()


def nearest_of(rows, queries, **settings):
    model = Regressor("knn", k=1, **PLAIN | settings).partial_fit(rows, np.arange(len(rows)))
    return model.predict(queries).round().astype(int)


@pytest.mark.parametrize(
    ("distance", "scipy_name"),
    [
        ("euclidean", "euclidean"),
        ("manhattan", "cityblock"),
        ("chebyshev", "chebyshev"),
        ("cosine", "cosine"),
        ("matching", "hamming"),
        ("jaccard", "jaccard"),
    ],
)
def test_the_nearest_row_is_scipys(distance, scipy_name):
    values = np.random.default_rng(0).normal(1, 2, size=(600, 12))
    values = {"matching": values.round(), "jaccard": (values > 1.5) * 1.0}.get(distance, values)
    rows, queries = values[:500], values[500:]
    distances = cdist(queries, rows, scipy_name)
    chosen = distances[np.arange(100), nearest_of(rows, queries, distance=distance)]
    assert chosen == pytest.approx(distances.min(axis=1), rel=1e-3)


def test_a_category_differs_by_one_and_a_field_that_the_query_lacks_is_skipped():
    rows = [{"x": 0.0, "kind": "a"}, {"x": 5.0, "kind": "b"}, {"x": 0.9, "kind": "c"}, {"x": 6.1, "kind": "d"}]
    queries = [{"x": 0.0, "kind": "c"}, {"x": 5.0, "kind": "d"}, {"kind": "b"}, {"x": 7.0}]
    assert nearest_of(rows, queries).tolist() == [2, 1, 1, 3]


def test_votes_and_means_over_a_sliding_window_are_scikit_learns():
    rng = np.random.default_rng(1)
    rows, queries, labels = rng.normal(size=(900, 4)) + 1e8, rng.normal(size=(200, 4)) + 1e8, rng.integers(3, size=900)
    held = rows[-300:] - 1e8, labels[-300:]
    shares = Classifier("knn", k=5, window=300, **PLAIN).partial_fit(rows, labels).predict_proba(queries)
    assert np.allclose(shares, KNeighborsClassifier(5).fit(*held).predict_proba(queries - 1e8))
    means = Regressor("knn", k=5, window=300, **PLAIN).partial_fit(rows, labels).predict(queries)
    assert np.allclose(means, KNeighborsRegressor(5).fit(*held).predict(queries - 1e8))


def test_noisy_labels_choose_a_large_k_and_fine_detail_a_small_one():
    rng = np.random.default_rng(2)
    rows = rng.random((3000, 1))
    noisy, fine = (rows[:, 0] > 0.5) ^ (rng.random(3000) < 0.2), (rows[:, 0] * 300).astype(int) % 2
    ks = [Classifier("knn").partial_fit(rows, y).describe()["model"]["memories"][-1]["k"] for y in (noisy, fine)]
    assert ks[0] == 16 and ks[1] <= 4


def test_short_memories_recover_sooner_from_a_change():
    rows = np.random.default_rng(3).normal(size=(3600, 2))
    labels = (rows[:, 0] > 0) ^ (np.arange(3600) > 3000)
    right = [Classifier("knn", short_memories=s).test_then_train(rows, labels) == labels for s in (True, False)]
    assert right[0][3100:].mean() > 0.85 > 0.6 > right[1][3100:].mean()


def test_learned_weights_find_two_features_that_only_matter_together():
    rows = np.random.default_rng(4).normal(size=(6000, 20))
    labels = rows[:, 3] * rows[:, 11] > 0
    weighted, plain = (Classifier("knn", distance=d).partial_fit(rows, labels) for d in ("weighted", "euclidean"))
    assert {each["feature"] for each in weighted.describe()["model"]["features"][:2]} == {"3", "11"}
    assert weighted.report()["recent"]["accuracy"] > 0.93 > 0.8 > plain.report()["recent"]["accuracy"]


def test_wide_rows_shorten_the_scan_until_irrelevant_features_are_dropped():
    rows = np.random.default_rng(5).normal(size=(7000, 500))
    labels = rows[:, 0] + rows[:, 1] > 0
    model = Classifier("knn").partial_fit(rows[:400], labels[:400])
    assert model.describe()["model"]["memories"][-1]["rows"] == 131072 // 500
    model.partial_fit(rows[400:], labels[400:])
    assert model.describe()["model"]["memories"][-1]["rows"] == 2048
    assert model.report()["recent"]["accuracy"] > 0.9


def test_a_late_label_is_judged_by_the_neighbours_of_its_time():
    learner = shaped_learner("knn", [0], 2, k=1, short_memories=False)
    run_learner(learner, [[0.0], [9.0]], [0, 0])
    row, memo = np.array([[4.0]]), np.zeros((1, learner.memo_width))
    learner.run_late(row, np.array([UNLABELLED]), np.zeros((1, 2)), memo)
    run_learner(learner, row, [1])
    before = learner.state()["errors"].item()
    learner.run_late(row, np.array([1]), np.zeros((1, 2)), memo)
    assert learner.state()["errors"].item() > before


def test_no_probability_is_rounded_to_over_one():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(6000, 2))
    labels = (rows[:, 0] + 0.3 * rng.normal(size=6000) > 0).astype(int)
    model = Classifier("knn")
    for first in range(0, 6000, 100):
        model.partial_fit(rows[first : first + 100], labels[first : first + 100])
        assert model.predict_proba(rows[:100]).max() <= 1
