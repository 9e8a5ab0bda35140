import numpy as np

from tests.kit import run_learner, shaped_learner
from tideturn.learners.trees.hoeffding import MAX_DEPTH
from tideturn.learners.trees.splits import NO_FEATURE
from tideturn.learners.trees.window_nodes import chain


def depth(nodes):
    deepest, level = -1, [0]
    while level:
        inner = [index for index in level if nodes[index]["feature"] != NO_FEATURE]
        deepest, level = deepest + 1, [child for index in inner for child in chain(nodes, nodes[index]["first_child"])]
    return deepest


def test_a_field_that_counts_up_stops_deepening_the_tree_which_still_follows_the_runs():
    rows, labels = np.arange(60_000.0)[:, None], np.arange(60_000) // 300 % 2
    learner = shaped_learner("vfdt", [0], 2)
    right = run_learner(learner, rows, labels).argmax(axis=1) == labels
    assert depth(learner.state()["nodes"]) == MAX_DEPTH
    assert right[-6000:].mean() > right[:6000].mean() - 0.1


def test_flags_that_turn_on_one_after_another_stop_deepening_cvfdt():
    period, labels = np.arange(40_000) // 400, np.arange(40_000) % 2 == 0
    rows = period[:, None] > np.arange(100)
    rows[np.arange(40_000), period] = labels
    learner = shaped_learner("cvfdt", [2] * 100, 2, window=1000, check_period=10**9)
    run_learner(learner, rows, labels)
    assert depth(learner.state()["nodes"]) == MAX_DEPTH
