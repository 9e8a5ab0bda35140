import math

import numpy as np
import pytest

from tideturn import Clusterer
from tideturn.errors import ConfigError
from tideturn.learners.base import Shape
from tideturn.learners.clustering.dense_pools import NOW, outlier_limit
from tideturn.learners.clustering.denstream import DenStream, DenStreamSettings


def started(sample, **settings):
    learner = DenStream(DenStreamSettings(**settings))
    learner.reshape(Shape((0,) * len(sample[0])))
    learner.start(np.array(sample, float))
    return learner


def test_old_weight_fades_before_a_point_is_added():
    learner = started([[0.0]] * 100, epsilon=1.0, speed=1.0, mu=1.05, beta=1.0)
    state = learner.state()
    state["facts"][NOW] = 39
    learner.restore(state)
    learner.learn(np.array([[1.0]]))
    weights, means, _ = learner.summaries()
    assert (*weights, *means[0]) == pytest.approx((1.09766, 0.91103), abs=1e-5)


def test_pruning_period_and_outlier_limit():
    assert DenStreamSettings().pruning_period == 4
    assert [outlier_limit(age, 4.0, -0.25 * math.log(2)) for age in (0.0, 4.0, 8.0)] == pytest.approx([1, 1.5, 1.75])


@pytest.mark.parametrize("shift", [0, -23_000, 1e8])
def test_a_squares_radius_does_not_depend_on_its_place(shift):
    weights, _, squares = started(np.array([[0, 0], [0, 2], [2, 0], [2, 2]]) + shift, epsilon=3.0).summaries()
    assert np.sqrt(squares.sum(axis=0) / weights) == pytest.approx([math.sqrt(2)])


@pytest.mark.parametrize(("adjacency", "n_clusters"), [("valleys", 2), ("epsilon", 2), ("radii", 4)])
def test_a_chain_of_cores_is_one_cluster_if_they_are_adjacent(adjacency, n_clusters):
    learner = started([[0.0], [1.5], [3.0], [20.0]] * 20, epsilon=1.0, adjacency=adjacency)
    labels = learner.group(learner.summaries(), 0).labels
    assert len(labels) == 4 and len(set(labels)) == n_clusters and labels[3] not in labels[:3]


def test_a_refused_point_leaves_no_trace_and_is_promoted_with_company():
    learner = started([[0.0]] * 3, epsilon=1.0)
    learner.learn(np.array([[2.9], [2.9]]))
    assert [array.tolist() for array in learner.summaries()[1:]] == [[[0.0]], [[0.0]]]
    learner.learn(np.array([[2.9]]))
    assert learner.summaries().means.tolist() == [[0.0, 2.9]]


def test_faded_micro_clusters_of_both_kinds_are_pruned():
    learner = started([[0.0]] * 10 + [[50.0]], epsilon=1.0, speed=10.0)
    learner.learn(np.full((200, 1), 9.0))
    assert (learner.summaries().means.tolist(), learner.state()["outlier_size"][0]) == ([[9.0]], 0)


def test_beta_times_mu_must_be_over_one():
    with pytest.raises(ConfigError, match="beta"):
        Clusterer("denstream", beta=0.2, mu=2.0)
