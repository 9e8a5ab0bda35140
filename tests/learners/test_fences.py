"""Spikes and stray labels, in the learners whose statistics would otherwise keep them."""

import numpy as np
import pytest

from tests.kit import run_learner, shaped_learner
from tideturn import Regressor
from tideturn.learners.base import resized
from tideturn.learners.trees.fences import limits, new_fences, widen


def normal_rows(n_rows, n_features=1):
    return np.random.default_rng(0).normal(size=(n_rows, n_features))


def limits_after(values, labels=None):
    fences = resized(new_fences(), len(new_fences()), 1)
    for row, value in enumerate(np.ravel(values).tolist()):
        widen(fences, 0, value, row % 2 if labels is None else labels[row])
    return np.abs(limits(fences, 0))


@pytest.mark.parametrize("row", [0, 1, 2, 63, 64, 499])
@pytest.mark.parametrize("spike", [1e100, -1e100])
def test_a_spike_at_any_row_leaves_the_fences_near_the_other_values(row, spike):
    values = normal_rows(500)
    values[row] = spike
    assert limits_after(values) == pytest.approx(25, abs=10)


def test_spikes_far_apart_do_not_confirm_each_other_but_a_new_level_or_a_rare_flag_does():
    values, flags = normal_rows(1000), np.zeros((5000, 1))
    values[::200], flags[[1000, 4000]] = 1e9, 1
    assert limits_after(values).max() < 40
    assert limits_after(np.append(values, [1e6, 1e6]))[1] > 1e6
    assert limits_after(flags)[1] > 1


def test_fences_narrow_for_a_new_unit_but_not_for_a_counter_or_a_quiet_class():
    values = normal_rows(1000)
    values[500:] *= 1e-3
    assert limits_after(values).max() < 0.1
    assert limits_after(values, [0] * 500 + [1] * 500).min() > 10
    assert limits_after(np.arange(10_000.0)).min() > 10_000


def test_a_tree_learns_a_field_again_in_a_smaller_unit():
    rows = normal_rows(3000, 2)
    labels = rows.sum(axis=1) > 0
    rows[1000:, 0] *= 1e-3
    assert (run_learner(shaped_learner("vfdt", [0, 0], 2), rows, labels).argmax(axis=1) == labels)[2000:].mean() > 0.93


@pytest.mark.parametrize("row", [0, 1, 5, 100])
@pytest.mark.parametrize("spike", [1e4, -1e100])
def test_a_spike_in_the_only_telling_field_does_a_tree_no_lasting_harm(row, spike):
    rows = normal_rows(3000)
    labels = rows[:, 0] > 0
    rows[row] = spike
    assert (run_learner(shaped_learner("vfdt", [0], 2), rows, labels).argmax(axis=1) == labels)[1000:].mean() > 0.95


def test_one_trace_in_a_constant_field_does_not_sway_naive_bayes():
    labels = np.arange(150) % 2
    rows = np.column_stack([normal_rows(150)[:, 0] + labels, np.zeros(150)])
    clean = run_learner(shaped_learner("vfdt", [0, 0], 2), rows, labels)
    rows[20, 1] = 5.6e-17
    assert run_learner(shaped_learner("vfdt", [0, 0], 2), rows, labels) == pytest.approx(clean)


@pytest.mark.parametrize("row", [0, 2, 50, 700])
def test_the_knn_never_repeats_a_wild_target(row):
    rows = normal_rows(1500)
    targets = 3 * rows[:, 0]
    targets[row] = 1e100
    errors = np.abs(Regressor("knn").test_then_train(rows, targets) - 3 * rows[:, 0])
    assert errors[4:].max() < 1e4
    assert errors[100:].mean() < 0.3


def test_a_tree_splits_as_soon_after_many_stray_labels():
    rows = normal_rows(2000, 2)
    labels = (rows[:, 0] > 0).astype(int)
    labels[:256] = np.arange(256)
    learner = shaped_learner("vfdt", [0, 0], 256)
    run_learner(learner, rows[:800], labels[:800])
    assert len(learner.state()["nodes"]) > 1


@pytest.mark.parametrize("name", ["auto", "knn", "vfdt", "cvfdt", "forest", "sea", "wce", "repro", "rules"])
def test_classes_that_take_over_the_codes_of_junk_are_learned_as_well(name):
    rows = normal_rows(4000, 4)
    labels = (rows[:, 0] + rows[:, 1] / 2 > 0).astype(int)
    clean = run_learner(shaped_learner(name, [0] * 4, 2), rows[256:], labels[256:]).argmax(axis=1)
    labels[:256] = np.arange(256)
    after_junk = run_learner(shaped_learner(name, [0] * 4, 256), rows, labels).argmax(axis=1)
    assert (after_junk == labels)[-2500:].mean() > (clean == labels[256:])[-2500:].mean() - 0.03
