"""What classifiers, and the k-NN regressor, answer once labels stop."""

import numpy as np
import pytest

from tideturn import Classifier
from tideturn.learners.base import STALE, UNLABELLED, Shape
from tideturn.learners.recency import freshness, new_recency, note_label, resized_recency
from tideturn.learners.registry import create_learner

N_LABELLED, N_ROWS = 6000, 9000
CLASSIFIERS = ["auto", "boost", "knn", "forest", "cvfdt", "sea", "wce", "repro", "rules", "linear"]


def runs(length, n_classes=4):
    rng = np.random.default_rng(0)
    return np.concatenate([rng.permutation(n_classes) for _ in range(N_ROWS // length)]).repeat(length)[:N_ROWS]


def rows_near(centres):
    """The best possible accuracy is about 0.82."""
    return 2 * np.eye(4)[centres] + np.random.default_rng(1).normal(size=(len(centres), 4))


def right_after_labels_stop(name, rows, labels, **options):
    given = [*labels[:N_LABELLED].tolist(), *[None] * (len(labels) - N_LABELLED)]
    return (Classifier(name, **options).test_then_train(rows, given) == labels)[N_LABELLED:]


def answers_at_ages(task, name, rows, truths, queries, ages):
    """Drives the learner itself, with a label on every row that it learns."""
    learner, classifying = create_learner(task, name, {}), task == "classification"
    width = int(truths.max()) + 1 if classifying else 1
    learner.reshape(Shape((0,) * rows.shape[1], width * classifying))
    learner.label_ages = np.zeros(len(rows), np.int64)
    learner.run(rows, truths, np.empty((len(rows), width)))
    answers = np.empty((len(ages), len(queries), width))
    for age, out in zip(ages, answers, strict=True):
        learner.label_ages = np.full(len(queries), age)
        learner.run(queries, np.full(len(queries), UNLABELLED if classifying else np.nan), out)
    return answers


def recency_after(labels, ages, late=False):
    recency = resized_recency(new_recency(), labels.max() + 1)
    for label, age in zip(labels.tolist(), np.broadcast_to(ages, labels.shape).tolist(), strict=True):
        note_label(recency, label, 1.0, age, late)
    return recency


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_last_run_is_not_repeated_for_ever(name):
    labels = runs(300)
    assert right_after_labels_stop(name, rows_near(labels), labels).mean() > 0.75


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_class_is_still_known_after_a_run_of_another_has_filled_every_window(name):
    labels = np.r_[np.arange(N_LABELLED) // 3000, np.arange(N_ROWS - N_LABELLED) % 2]
    assert right_after_labels_stop(name, rows_near(labels), labels).mean() > 0.8


@pytest.mark.parametrize("delay", [0, 20])
@pytest.mark.parametrize("order", ["short runs", "long runs", "rotation"])
def test_auto_goes_by_the_features_whatever_the_order_was(order, delay):
    labels = {"short runs": runs(20), "long runs": runs(1500), "rotation": np.arange(N_ROWS) % 4}[order]
    labels[N_LABELLED:] = np.random.default_rng(2).integers(4, size=N_ROWS - N_LABELLED)
    assert right_after_labels_stop("auto", rows_near(labels), labels, label_delay=delay).mean() > 0.72


def test_wrong_labels_within_runs_do_not_hide_them():
    rng, labels = np.random.default_rng(2), runs(300)
    rows, wrong = rows_near(labels), np.flatnonzero(rng.random(N_LABELLED) < 0.15)
    labels[wrong] = rng.integers(4, size=len(wrong))
    assert right_after_labels_stop("auto", rows, labels).mean() > 0.77


@pytest.mark.parametrize("name", ["auto", "knn"])
@pytest.mark.parametrize(("length", "change"), [(300, 3600), (20, 5200)])
def test_stale_answers_keep_to_the_new_concept(name, length, change):
    labels = runs(length)
    rows = rows_near((labels + (np.arange(N_ROWS) >= change)) % 4)
    assert right_after_labels_stop(name, rows, labels).mean() > 0.72


def test_a_run_is_still_believed_just_after_its_last_label():
    labels = np.roll(runs(300), 150)
    assert right_after_labels_stop("auto", rows_near(labels), labels)[:20].all()


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("cut", [0.0, 2.5], ids=["even", "rare"])
def test_with_independent_rows_the_age_changes_no_bit(name, cut):
    rows = np.random.default_rng(3).normal(size=(4100, 3))
    labels = (rows[:, 0] > cut).astype(np.int64)
    fresh, *older = answers_at_ages("classification", name, rows[100:], labels[100:], rows[:100], [0, 7, STALE])
    assert (older == fresh).all()


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.999, 0.001], [1 / 40] * 40], ids=["even", "rare", "many"])
def test_independent_labels_never_pass_for_dependent_ones(shares):
    for seed in range(5):
        recency = resized_recency(new_recency(), len(shares))
        for label in np.random.default_rng(seed).choice(len(shares), size=5000, p=shares).tolist():
            note_label(recency, label, 1.0, 0, False)
            assert freshness(recency, STALE, True) == 1


def test_labels_are_fresh_for_as_long_as_they_usually_take():
    labels = runs(20)[:3000]
    sparse, batched = recency_after(labels, 49), recency_after(labels, 500 * (np.arange(3000) % 500 == 0), late=True)
    assert freshness(recency_after(labels, 0), 49, True) < 0.1
    assert freshness(sparse, 49, True) == freshness(batched, 500, True) == 1
    assert max(freshness(sparse, 5000, True), freshness(batched, 5000, True)) < 0.01


def test_one_long_silence_does_not_become_the_usual_wait():
    ages = np.where(np.arange(3000) == 2990, STALE, 0)
    assert all(freshness(recency_after(runs(20)[:3000], ages, late), 100, True) < 0.01 for late in (False, True))


def test_the_regressor_stops_echoing_the_last_level():
    rng = np.random.default_rng(4)
    levels = rng.permuted(np.tile(np.arange(5.0), (4, 1)), axis=1).repeat(300)
    rows, queries = levels[:, None] + rng.normal(0, 0.3, (6000, 1)), np.arange(5.0)[:, None]
    fresh, stale = answers_at_ages("regression", "knn", rows, levels, queries, [0, 3000])
    assert np.abs(stale - queries).mean() < 0.3 < 1 < np.abs(fresh - queries).mean()


def test_the_regressor_keeps_a_shift_and_ignores_the_age_of_independent_rows():
    rows = np.random.default_rng(5).normal(size=(8000, 2))
    shifted = rows[:, 0] + 10 * (np.arange(8000) > 7500)
    assert answers_at_ages("regression", "knn", rows, shifted, rows[:100], [STALE]).mean() == pytest.approx(10, abs=0.5)
    fresh, stale = answers_at_ages("regression", "knn", rows, np.exp(rows[:, 0]), rows[:100], [0, STALE])
    assert (fresh == stale).all()
