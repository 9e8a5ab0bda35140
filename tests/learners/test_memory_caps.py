"""Classifiers keep within `max_megabytes`, even with as many features and classes as the default limits allow."""

import numpy as np
import pytest

from tests.kit import run_learner, shaped_learner
from tideturn.learners.base import UNLABELLED, Shape


def size(learner):
    return sum(array.nbytes for array in learner.state().values())


def clusters(n_rows, n_features, n_classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(n_classes, size=n_rows)
    return rng.normal(size=(n_classes, n_features))[labels] + 0.5 * rng.normal(size=(n_rows, n_features)), labels


@pytest.mark.parametrize("name", ["auto", "boost", "vfdt", "forest", "cvfdt", "linear"])
def test_the_largest_default_shape_fits_the_default_cap_and_is_learned(name):
    learner, (rows, labels) = shaped_learner(name, [0] * 2000, 256), clusters(600, 2000, 20)
    assert (run_learner(learner, rows, labels).argmax(axis=1) == labels)[-100:].mean() > 0.9
    assert size(learner) <= learner.settings.max_megabytes * 1e6


@pytest.mark.parametrize("name", ["auto", "boost", "vfdt", "forest"])
def test_a_model_that_outgrows_its_cap_keeps_its_oldest_features_and_is_restored_exactly(name):
    cap = 8 if name in ("auto", "boost") else 1  # Their trees alone have a value for each leaf and class.
    learner, (rows, labels) = shaped_learner(name, [0] * 6, 4, max_megabytes=cap), clusters(3000, 6, 4)
    run_learner(learner, rows, labels)
    shape = Shape((0,) * 6 + (200, 0) * 100, 50)
    learner.reshape(shape)
    wide = np.pad(rows, ((0, 0), (0, 200)), constant_values=np.nan)
    assert (run_learner(learner, wide, [UNLABELLED] * 3000).argmax(axis=1) == labels).mean() > 0.9
    restored = shaped_learner(name, *shape, max_megabytes=cap)
    restored.restore(learner.state())
    wide[:, 6:] = np.random.default_rng(1).integers(200, size=(3000, 200))
    assert np.array_equal(*(run_learner(each, wide[:500], labels[:500]) for each in (learner, restored)))
    assert size(learner) <= cap * 1e6


@pytest.mark.parametrize("name", ["vfdt", "forest"])
def test_a_model_that_was_stored_over_its_cap_opens(name):
    shape, (rows, labels) = Shape((0,) * 100, 20), clusters(150, 100, 4)
    large, small = (shaped_learner(name, *shape, max_megabytes=cap) for cap in (32, 0.1 if name == "vfdt" else 2))
    run_learner(large, rows, labels)
    small.restore(small.state() | {k: v for k, v in large.state().items() if not k.startswith("fallback_")})
    assert (run_learner(small, rows, labels).argmax(axis=1) == labels).mean() > 0.9


@pytest.mark.parametrize("n_rows", [5, 30, 130])
def test_a_shortened_window_keeps_its_newest_rows(n_rows):
    learner, rows = shaped_learner("knn", [0], 2, window=50), np.arange(n_rows + 3.0)[:, None]
    run_learner(learner, rows[:n_rows], [0] * n_rows)
    learner.votes.shorten(12)
    run_learner(learner, rows[n_rows:], [0] * 3)
    assert sorted(learner.state()["rows"][:, 0]) == rows[-12:, 0].tolist()


def test_a_tree_with_room_for_one_leaf_keeps_what_that_leaf_knows():
    learner, (rows, labels) = shaped_learner("vfdt", [0] * 40, 20, max_megabytes=0.05, tau=1), clusters(3000, 40, 20)
    assert (run_learner(learner, rows, labels).argmax(axis=1) == labels)[-1000:].mean() > 0.95
