import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from river import tree as river_tree
from scipy import stats

from tests.kit import records_of, run_learner, shaped_learner
from tideturn import Classifier
from tideturn.generators import Stream
from tideturn.learners.arithmetic import exp_of_negative, log_of_positive
from tideturn.learners.base import Shape
from tideturn.learners.trees.leaves import refresh_slot
from tideturn.learners.trees.splits import best_split, hoeffding_bound
from tideturn.learners.trees.vfdt import VFDT, VFDTSettings


def n_nodes(learner):
    return len(learner.state()["nodes"])


def size(learner):
    return sum(array.nbytes for array in learner.state().values())


def test_the_bound_matches_the_worked_figures():
    assert hoeffding_bound(2, 1e-7, 200.0) == pytest.approx(0.200737, abs=1e-6)
    assert hoeffding_bound(2, 1e-7, 3223.0) >= 0.05 > hoeffding_bound(2, 1e-7, 3224.0)


@pytest.mark.parametrize("n_values", [0, 4], ids=["numeric", "categorical"])
@pytest.mark.parametrize(("twins", "split_at"), [(True, 3400), (False, 200)])
def test_a_clear_winner_splits_at_once_and_a_tie_waits_for_tau(n_values, twins, split_at):
    labels = np.arange(split_at) % 2
    rows = np.column_stack([labels if twins else np.random.default_rng(0).integers(2, size=split_at), labels])
    learner = shaped_learner("vfdt", [n_values] * 2, 2)
    run_learner(learner, rows[:-1], labels[:-1])
    assert n_nodes(learner) == 1
    run_learner(learner, rows[-1:], labels[-1:])
    assert n_nodes(learner) == 3
    assert twins or learner.tree.nodes[0]["feature"] == 1


def test_one_class_never_splits_or_grows():
    learner, rows = shaped_learner("vfdt", [0, 0], 2), np.random.default_rng(0).random((50_000, 2))
    run_learner(learner, rows[:10], np.zeros(10))
    before = size(learner)
    run_learner(learner, rows, np.zeros(len(rows)))
    assert (n_nodes(learner), size(learner)) == (1, before)


def test_accuracy_on_a_steady_sea_concept_is_within_a_point_of_rivers():
    records = records_of(Stream("sea", schedule=[0]).columns(30_000))
    labels, peer, right = [record.pop("label") for record in records], river_tree.HoeffdingTreeClassifier(), 0
    for record, label in zip(records, labels, strict=True):
        right += peer.predict_one(record) == label
        peer.learn_one(record, label)
    assert (Classifier("vfdt").test_then_train(records, labels) == labels).mean() > right / len(labels) - 0.01


def unsplit_leaf(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(300) % 3
    rows = rng.normal(size=(300, 3)) * rng.uniform(0.5, 2, 3) + labels[:, None] * rng.normal(size=3)
    learner = shaped_learner("vfdt", [0] * 3, 3, grace_period=10**6)
    run_learner(learner, rows, labels)
    return learner, rows, labels


@given(st.integers(0, 10**6))
def test_the_best_split_equals_a_plain_recomputation(seed):
    learner, rows, labels = unsplit_leaf(seed)
    best = []
    for column in rows.T:
        gains = {}
        for threshold in np.linspace(column.min(), column.max(), 12)[1:-1]:
            classes = [column[labels == c] for c in range(3)]
            shares = [
                0
                if threshold < x.min()
                else 1
                if threshold >= x.max()
                else stats.norm.cdf(threshold, x.mean(), x.std(ddof=1))
                for x in classes
            ]
            sides = [100 * np.array(shares), 100 * (1 - np.array(shares))]
            if min(side.sum() for side in sides) > 3:
                gains[threshold] = math.log2(3) - sum(s.sum() / 300 * stats.entropy(s, base=2) for s in sides)
        best.append(max((gain, threshold) for threshold, gain in gains.items()))
    feature, threshold, lead = best_split(learner.leaves, 0, 300.0)
    first, second = sorted(best, reverse=True)[:2]
    assert (feature, threshold) == (best.index(first), pytest.approx(first[1]))
    assert lead == pytest.approx(first[0] - second[0], abs=1e-4)


def test_leaf_probabilities_equal_gaussian_naive_bayes_over_the_present_features():
    learner, rows, labels = unsplit_leaf(1)
    refresh_slot(learner.leaves, 0)
    queries = np.random.default_rng(2).normal(size=(20, 3))
    queries[::2, 1] = np.nan
    densities = [stats.norm.pdf(queries, rows[labels == c].mean(0), rows[labels == c].std(0, ddof=1)) for c in range(3)]
    expected = np.nanprod(densities, axis=2).T
    found = run_learner(learner, queries, [-1] * 20)
    assert found == pytest.approx(expected / expected.sum(axis=1, keepdims=True), abs=0.01)


def test_an_unseen_category_gets_a_branch_only_by_learning_and_a_gap_takes_the_heaviest():
    learner, codes = shaped_learner("vfdt", [8], 2), np.array([1, 2, 2, 2] * 50)
    run_learner(learner, codes[:, None], codes - 1)
    assert run_learner(learner, [[np.nan], [5]], [-1, -1]).tolist() == [[0, 1], [0.25, 0.75]]
    assert n_nodes(learner) == 3
    assert run_learner(learner, [[5], [5]], [0, -1])[1].tolist() == [1, 0]


def test_a_meaningless_field_with_many_values_is_not_split_on():
    rng, learner = np.random.default_rng(0), shaped_learner("vfdt", [64], 2)
    run_learner(learner, rng.integers(60, size=(3000, 1)), rng.integers(2, size=3000))
    assert n_nodes(learner) == 1


def test_size_levels_off_at_the_cap_and_holds_when_the_shape_grows():
    rng, learner, sizes = np.random.default_rng(0), shaped_learner("vfdt", [0] * 4, 2, max_megabytes=0.05), []
    for _ in range(4):
        run_learner(learner, rng.random((750_000, 4)), rng.integers(2, size=750_000))
        sizes.append(size(learner))
    assert 45_000 < sizes[-2] == sizes[-1] < 51_000
    learner.reshape(Shape((0,) * 4 + (8, 0), 20))
    rows = np.column_stack([rng.random((50_000, 4)), rng.integers(8, size=(50_000, 2))])
    assert np.allclose(run_learner(learner, rows, rng.integers(20, size=50_000)).sum(axis=1), 1)
    assert size(learner) < 51_000


def test_at_the_cap_statistics_move_to_the_leaves_that_err():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.integers(1, 21, 60_000), rng.normal(size=(60_000, 30))])
    labels = np.where(rows[:, 0] == 20, rows[:, 1] > 0, rows[:, 0] % 2).astype(int)
    rows[:400, 0] = np.minimum(rows[:400, 0], 19)  # Its leaf comes last, when every slot is taken.
    labels[:400] = rows[:400, 0] % 2
    learner = shaped_learner("vfdt", [32] + [0] * 30, 2, max_megabytes=0.03)
    right = run_learner(learner, rows, labels).argmax(axis=1) == labels
    assert learner.tree.header["max_slots"] < 10
    assert right[30_000:][rows[30_000:, 0] == 20].mean() > 0.85


@given(st.floats(-599, 0), st.floats(1e-300, 1e300))
def test_the_branchless_exp_and_log_match_the_librarys(x, y):
    assert exp_of_negative(x) == pytest.approx(math.exp(x), rel=1e-9, abs=0)
    assert log_of_positive(y) == pytest.approx(math.log(y), abs=1e-9)
    assert exp_of_negative(-math.inf) == 0


def test_a_full_tree_that_must_shrink_gives_up_a_late_category_and_not_its_root():
    rng, learner = np.random.default_rng(0), shaped_learner("vfdt", [6, 0, 0], 2, max_megabytes=0.04)

    def accuracy(n_rows, codes=(1, 2, 3, 4)):
        rows = np.column_stack([rng.choice(codes, n_rows), rng.random((n_rows, 2))])
        labels = (rows[:, 0] % 2 == 1) ^ (rows[:, 1] > 0.8) ^ (rows[:, 2] > 0.9) ^ (rng.random(n_rows) < 0.05)
        return (run_learner(learner, rows, labels).argmax(axis=1) == labels).mean()

    while learner.tree.header["n_nodes"][0] < learner.tree.header["max_nodes"][0] - 6:
        accuracy(500)
    accuracy(1, [5])
    before = accuracy(20_000)
    learner.reshape(Shape((6, 0, 0), 3))
    assert accuracy(20_000) > before - 0.03


def test_a_tree_that_was_stored_before_its_first_shape_keeps_its_root():
    stored, restored = VFDT(VFDTSettings()), VFDT(VFDTSettings())
    restored.reshape(Shape())
    restored.restore(stored.state())
    assert len(restored.tree.nodes) == 1  # Without a root, the kernel below would never return.
    restored.reshape(Shape((0, 0), 2))
    rows = np.random.default_rng(0).normal(size=(300, 2))
    expected = run_learner(shaped_learner("vfdt", (0, 0), 2), rows, rows[:, 0] > 0)
    assert np.array_equal(run_learner(restored, rows, rows[:, 0] > 0), expected)
