import numpy as np
import pytest
from scipy import stats

from tests.kit import run_learner, shaped_learner
from tideturn.learners.ensembles.forest import poisson_quantiles


def corner(n_rows, n_features=4, seed=0):
    rows = np.random.default_rng(seed).random((n_rows, n_features))
    return rows, ((rows[:, 0] > 0.3) & (rows[:, 1] > 0.3)).astype(int)


def hits(learner, rows, labels):
    return run_learner(learner, rows, labels).argmax(axis=1) == labels


@pytest.mark.parametrize("mean", [0.1, 1, 6, 50])
def test_row_weights_are_scipys_poisson_quantiles(mean):
    assert np.array_equal(poisson_quantiles(mean, 1024), stats.poisson.ppf((np.arange(1024) + 0.5) / 1024, mean))


def test_one_tree_with_every_feature_and_unit_weights_is_vfdt():
    rows, labels = corner(5000)
    shared = {"grace_period": 100, "delta": 0.01, "tau": 0.1}
    forest = shaped_learner("forest", [0] * 4, 2, trees=1, feature_share=1, drift_rows=1e12, **shared)
    forest.arrays.weights[:] = 1
    tree = shaped_learner("vfdt", [0] * 4, 2, **shared)
    tree.leaves = tree.leaves._replace(pooled_weight=forest.vfdts[0].leaves.pooled_weight)
    assert np.allclose(run_learner(forest, rows, labels), run_learner(tree, rows, labels))


def test_a_leaf_gathers_statistics_for_its_subspace_only():
    forest = shaped_learner("forest", [0] * 10, 2, feature_share=0.3, grace_period=10**6, warning_rows=1e12)
    run_learner(forest, *corner(50, 10))
    seen = forest.state()["pooled"] > 0
    assert (seen.sum(axis=1) == 3).all()
    assert len(np.unique(seen, axis=0)) > 5


def test_a_reversed_concept_replaces_every_tree_and_is_soon_learned():
    rows, labels = corner(11_000)
    labels[10_000:] ^= 1
    forest = shaped_learner("forest", [0] * 4, 2)
    assert hits(forest, rows[:10_000], labels[:10_000])[-1000:].mean() > 0.97
    before = forest.arrays.members["replacements"].copy()
    assert hits(forest, rows[10_000:], labels[10_000:])[300:].mean() > 0.9
    assert (forest.arrays.members["replacements"] > before).all()


def test_it_keeps_to_its_memory_cap_and_keeps_predicting():
    rows, labels = corner(20_000)
    forest = shaped_learner("forest", [0] * 4, 2, max_megabytes=0.2)
    assert hits(forest, rows, labels)[-2000:].mean() > 0.93
    assert sum(array.nbytes for array in forest.state().values()) < 0.25e6


def test_with_late_labels_a_tree_is_judged_by_its_memo():
    rows, labels = corner(500)
    forest = shaped_learner("forest", [0] * 4, 2)
    wrong = np.repeat(2.0 - labels[:, None], forest.memo_width, axis=1)
    forest.run_late(rows, labels, np.empty((500, 2)), wrong)
    assert {tree["accuracy"] for tree in forest.describe(None)["trees"]} == {0.0}
