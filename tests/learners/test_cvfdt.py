import numpy as np
import pytest

from tests.kit import run_learner, shaped_learner
from tideturn.generators import Stream
from tideturn.learners.base import Names, Shape
from tideturn.learners.trees.window_nodes import ROOT, chain

HASTY = {"window": 700, "check_period": 60, "growth_rows": 40, "test_rows": 30, "grace_period": 25, "tau": 0.2}


def names_for(learner):
    n_values = learner.shape.n_values
    return Names([f"x{f}" for f in range(len(n_values))], [range(n) for n in n_values], range(learner.shape.n_classes))


def described(learner):
    return learner.describe(names_for(learner))


def hits(learner, rows, labels):
    return run_learner(learner, rows, labels).argmax(axis=1) == labels


def subtree(nodes, index):
    return [index, *(n for child in chain(nodes, nodes[index]["first_child"]) for n in subtree(nodes, child))]


def restless_stream(n_rows, seed):
    """Two numbers, one of which leaves its range, and a category with late values; gaps; three classes."""
    rng, time = np.random.default_rng(seed), np.arange(n_rows)
    rows = np.column_stack([rng.random((n_rows, 2)), rng.integers(2 + time * 4 // n_rows)])
    concepts = [(rows[:, 0] * 3).astype(int), (rows[:, 2] + (rows[:, 1] > 0.5)) % 3, (rows[:, :2] > 0.4).sum(axis=1)]
    labels = np.where(rng.random(n_rows) < 0.1, rng.integers(3, size=n_rows), np.choose(time // 900 % 3, concepts))
    rows[time > 2000, 1] += 5
    rows[rng.random(rows.shape) < 0.05] = np.nan
    return rows, labels.astype(int)


def assert_counts_equal_a_recount(learner, rows, labels):
    """Returns how many nodes were checked inside alternates."""
    tree, met = learner.tree, []

    def check(index, numbers, in_alternate):
        node = tree.nodes[index]
        met.append(in_alternate)
        numbers = numbers[numbers >= node["first_row"]]
        if not node["is_alternate"]:
            expected = np.zeros_like(tree.counts[index])
            for f, values in enumerate(rows[numbers].T):
                codes = values if learner.shape.n_values[f] else learner.bins.edges[f].searchsorted(values)
                cells = learner.window.first_cells[f] + np.where(np.isnan(values), -1, codes).astype(int)
                np.add.at(expected, (cells, labels[numbers]), 1)
            assert np.array_equal(tree.counts[index], expected)
            assert np.array_equal(tree.class_counts[index], np.bincount(labels[numbers], minlength=expected.shape[1]))
            assert node["rows"] == len(numbers)
        for child in chain(tree.nodes, node["first_child"]):
            values = rows[numbers, node["feature"]]
            branches = values if np.isnan(node["threshold"]) else values > node["threshold"]
            led = np.where(np.isnan(values), child == node["heaviest_child"], branches == tree.nodes[child]["branch"])
            check(child, numbers[led], in_alternate)
        for alternate in chain(tree.nodes, node["first_alternate"]):
            check(alternate, numbers, True)

    check(ROOT, np.arange(len(rows))[-len(learner.window.rows) :], False)
    assert tree.nodes[ROOT]["rows"] == min(len(rows), len(learner.window.rows))
    assert len(met) == tree.header[0]["n_nodes"] <= len(tree.nodes)
    return sum(met)


@pytest.mark.parametrize("megabytes", [32, 0.03])
@pytest.mark.parametrize("seed", range(2))
def test_at_any_moment_the_counts_equal_a_recount_of_the_window(seed, megabytes):
    rows, labels = restless_stream(6000, seed)
    learner, in_alternates = shaped_learner("cvfdt", [0, 0, 6], 3, **HASTY, max_megabytes=megabytes), 0
    for first in range(0, len(rows), 97):
        run_learner(learner, rows[first : first + 97], labels[first : first + 97])
        in_alternates += assert_counts_equal_a_recount(learner, rows[: first + 97], labels[: first + 97])
    assert in_alternates and described(learner)["alternates_promoted"]


def test_more_features_at_the_cap_shrink_the_tree_and_window_and_keep_counts_exact():
    rows, labels = restless_stream(4000, 2)
    learner = shaped_learner("cvfdt", [0, 0, 6], 3, **HASTY, max_megabytes=0.06)
    run_learner(learner, rows[:1790], labels[:1790])
    n_nodes = learner.tree.header[0]["n_nodes"]
    learner.reshape(Shape((0, 0, 8) + (0,) * 15, 4))
    late = np.random.default_rng(0).random((4000, 15))
    late[:1790] = np.nan
    rows = np.hstack([rows, late])
    assert 1 < described(learner)["nodes"] <= len(learner.tree.nodes) < n_nodes and described(learner)["window"] < 700
    assert_counts_equal_a_recount(learner, rows[:1790], labels[:1790])
    run_learner(learner, rows[1790:], labels[1790:])
    assert_counts_equal_a_recount(learner, rows, labels)
    assert sum(a.nbytes for a in (*learner.tree[1:6], *learner.window[:3])) <= 60_000


def test_room_for_nodes_starts_small_and_outruns_the_fastest_growth():
    rng = np.random.default_rng(0)
    rows, labels = rng.integers(3, size=(400, 6)).astype(float), rng.integers(3, size=400)
    learner = shaped_learner("cvfdt", [0, 0, 0, 3, 3, 3], 3, grace_period=1, check_period=1, tau=1, delta=0.9)
    first_room = len(learner.tree.nodes)
    assert learner.tree.counts.nbytes < 100_000
    run_learner(learner, rows, labels)
    assert learner.tree.header[0]["n_nodes"] > first_room
    assert_counts_equal_a_recount(learner, rows, labels)


def test_counts_stay_exact_as_classes_and_categories_arrive():
    rows, labels = restless_stream(3000, 4)
    learner = shaped_learner("cvfdt", [0, 0, 6], 3, **HASTY)
    for step, part in enumerate(np.split(np.arange(3000), 6)):
        learner.reshape(Shape((0, 0, 6 + step), 3 + step))
        labels[part] += step
        run_learner(learner, rows[part], labels[part])
        assert_counts_equal_a_recount(learner, rows[: part[-1] + 1], labels[: part[-1] + 1])


def test_saving_among_alternates_and_forgetting_changes_no_bit():
    rows, labels = restless_stream(5000, 3)
    whole, saved = (shaped_learner("cvfdt", [0, 0, 6], 3, **HASTY) for _ in range(2))
    expected = run_learner(whole, rows, labels)
    for part in np.split(np.arange(5000), 20):
        state, saved = saved.state(), shaped_learner("cvfdt", [0, 0, 6], 3, **HASTY)
        saved.restore(state)
        assert np.array_equal(run_learner(saved, rows[part], labels[part]), expected[part])
    assert all(array.tobytes() == saved.state()[name].tobytes() for name, array in whole.state().items())


@pytest.mark.parametrize("n_values", [0, 2])
def test_when_the_label_moves_to_another_feature_the_root_promotes_an_alternate(n_values):
    rows = np.random.default_rng(0).integers(2, size=(10_000, 3))
    learner = shaped_learner("cvfdt", [n_values] * 3, 2)
    run_learner(learner, rows[:5000], rows[:5000, 0])
    assert learner.tree.nodes[ROOT]["feature"] == 0
    rivals = set()
    for part in np.split(rows[5000:9000], 40):
        run_learner(learner, part, part[:, 1])
        rivals |= {(rival["under"], rival["splits_on"]) for rival in described(learner)["alternates"]}
    assert ("all rows", "x1") in rivals
    assert learner.tree.nodes[ROOT]["feature"] == 1
    assert hits(learner, rows[9000:], rows[9000:, 1]).all()


@pytest.mark.parametrize("moved", ["feature", "threshold"])
def test_an_outdated_root_is_replaced_and_accuracy_recovers(moved):
    rows = np.random.default_rng(0).random((14_000, 3))
    after = rows[:, 1] > 0.5 if moved == "feature" else rows[:, 0] > 0.75
    labels = np.where(np.arange(14_000) < 5000, rows[:, 0] > 0.25, after)
    learner = shaped_learner("cvfdt", [0] * 3, 2, naive_bayes=False)
    run_learner(learner, rows[:5000], labels[:5000])
    root = learner.tree.nodes[ROOT]
    assert (root["feature"], root["threshold"]) == (0, pytest.approx(0.25, abs=1 / 16))
    assert hits(learner, rows[5000:], labels[5000:])[4000:].mean() > 0.95
    feature, threshold = (1, 0.5) if moved == "feature" else (0, 0.75)
    root = learner.tree.nodes[ROOT]
    assert (root["feature"], root["threshold"]) == (feature, pytest.approx(threshold, abs=1 / 16))


def test_drift_in_one_branch_leaves_the_other_branches_alone():
    rows = np.random.default_rng(0).integers(2, size=(16_000, 4))
    drifting = np.where(np.arange(16_000) < 8000, rows[:, 2], rows[:, 3])
    labels = np.where(rows[:, 0], 2 + drifting, rows[:, 1])
    learner = shaped_learner("cvfdt", [2] * 4, 4)
    run_learner(learner, rows[:8000], labels[:8000])
    nodes = learner.tree.nodes
    steady, changing = chain(nodes, nodes[ROOT]["first_child"])
    before = [nodes["id"][subtree(nodes, branch)].tolist() for branch in (steady, changing)]
    assert hits(learner, rows[8000:], labels[8000:])[-2000:].all()
    nodes = learner.tree.nodes
    assert nodes["feature"][[ROOT, steady, changing]].tolist() == [0, 1, 3]
    assert nodes["id"][subtree(nodes, steady)].tolist() == before[0]
    assert nodes["id"][subtree(nodes, changing)].tolist() != before[1]


def test_an_alternate_that_falls_behind_is_dropped():
    rows = np.random.default_rng(0).integers(2, size=(4000, 2))
    time = np.arange(4000)
    labels = np.where((time >= 1000) & (time < 1500), rows[:, 1], rows[:, 0])
    rows[1500:2200, 1] = rows[1500:2200, 0]  # For a while both splits are right.
    learner = shaped_learner("cvfdt", [2, 2], 2, window=500, grace_period=1000, tau=0)
    run_learner(learner, rows, labels)
    metadata = described(learner)
    assert [metadata[f"alternates_{fate}"] for fate in ("started", "promoted", "dropped")] == [1, 0, 1]


def test_without_forgetting_or_checks_it_splits_as_vfdt_does():
    def splits(node):
        return {child["test"]: splits(child) for child in node["children"]} if "children" in node else {}

    rng = np.random.default_rng(0)
    rows = rng.integers(3, size=(30_000, 5))
    labels = (rows @ [4, 3, 2, 1, 0] > 9) ^ (rng.random(30_000) < 0.1)
    shared = {"grace_period": 150, "delta": 1e-3, "tau": 0.06}
    windowed = shaped_learner("cvfdt", [3] * 5, 2, window=40_000, check_period=10**9, **shared)
    plain = shaped_learner("vfdt", [3] * 5, 2, **shared)
    for learner in (windowed, plain):
        run_learner(learner, rows, labels)
    assert described(plain)["nodes"] > 30
    assert splits(described(windowed)["tree"]) == splits(described(plain)["tree"])


def test_hundreds_of_features_do_not_underflow_naive_bayes():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=600)
    rows = rng.normal(size=(600, 900)) + 0.4 * labels[:, None]
    assert hits(shaped_learner("cvfdt", [0] * 900, 2), rows, labels)[300:].mean() > 0.95


@pytest.mark.parametrize(("name", "flip_period"), [("sea", None), ("hyperplane", None), ("sea", 10_000)])
def test_it_beats_vfdt_when_the_concept_changes(name, flip_period):
    columns = Stream(name, seed=3).columns(50_000)
    rows = np.column_stack([column for key, column in columns.items() if key.startswith("x")])
    labels = columns["label"] ^ (np.arange(50_000) // flip_period % 2 if flip_period else 0)
    windowed, plain = (hits(shaped_learner(n, [0] * rows.shape[1], 2), rows, labels).mean() for n in ("cvfdt", "vfdt"))
    assert windowed > plain + (0.1 if flip_period else 0.005)
