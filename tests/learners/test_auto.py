import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss

from tests.kit import Driver, messy_stream, run_learner, shaped_learner
from tideturn import Classifier
from tideturn.learners.base import Names
from tideturn.learners.blend.pooling import judge, learn_pools, new_pools, pool, resized_pools


def logistic_stream(n_rows, intercept=0.0, slope=1.5):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_rows, 4))
    chances = 1 / (1 + np.exp(-intercept - slope * (rows[:, 0] - rows[:, 1])))
    return rows, (rng.random(n_rows) < chances).astype(int), chances


def probabilities(name, rows, labels):
    return run_learner(shaped_learner(name, [0] * rows.shape[1], labels.max() + 1), rows, labels)


def test_it_is_the_default():
    assert type(Driver().pipeline.task.learner).__name__ == "AutoClassifier"


def test_pooling_matches_batch_logistic_regression_on_a_rash_and_a_useless_expert():
    _, labels, chances = logistic_stream(6000)
    rash = chances**3 / (chances**3 + (1 - chances) ** 3)
    said = np.column_stack([rash, np.random.default_rng(1).random(6000), np.full(6000, 0.5)])
    pools, blended = resized_pools(new_pools(np.array([0.5, 0.5, 0.0])), 2), np.empty((6000, 2))
    for opinions, label, out in zip(np.stack([1 - said, said], axis=2), labels, blended, strict=True):
        pool(pools, opinions, out)
        judge(pools.trust, pools.answers, opinions, label, False)
        learn_pools(pools, label)
    odds = np.log(said / (1 - said))
    hindsight = LogisticRegression().fit(odds, labels).predict_proba(odds)
    assert log_loss(labels, blended) < log_loss(labels, hindsight) + 0.015 < log_loss(labels, rash) - 0.1


def test_probabilities_are_near_the_true_ones():
    rows, labels, chances = logistic_stream(10_000)
    assert np.abs(probabilities("auto", rows, labels)[:, 1] - chances)[2000:].mean() < 0.03


def test_a_rare_class_is_ranked_well_at_its_true_rate():
    rows, labels, chances = logistic_stream(50_000, intercept=-11.5, slope=2.5)
    said = probabilities("auto", rows, labels)[:, 1]
    assert labels.mean() < 0.003
    assert said.mean() == pytest.approx(labels.mean(), rel=0.2)
    assert average_precision_score(labels, said) > 0.7 * average_precision_score(labels, chances)


@pytest.mark.parametrize(
    "concept",
    [
        lambda rows: rows.sum(axis=1) > 0,
        lambda rows: (rows[:, 0] > 0) ^ (rows[:, 1] > 0),
        lambda rows: (rows[:, 0] > 0.5) ^ (np.arange(len(rows)) // 1000 % 2 == 0),
    ],
    ids=["plane", "xor", "flipping"],
)
def test_it_keeps_up_with_the_best_single_learner(concept):
    rows = np.random.default_rng(0).normal(size=(5000, 8))
    labels = concept(rows).astype(int)
    names = ("auto", "forest", "vfdt", "knn", "linear")
    blend, *singles = ((probabilities(name, rows, labels).argmax(axis=1) == labels).mean() for name in names)
    assert blend > max(singles) - 0.01


@pytest.mark.parametrize("delay", [0, 101])
def test_it_follows_classes_in_rotation_however_late_the_labels(delay):
    rows, labels = np.random.default_rng(0).random((2000, 2)), np.arange(2000) % 5
    assert (Classifier("auto", label_delay=delay).test_then_train(rows, labels) == labels)[1000:].all()


def test_with_late_labels_it_does_not_trust_runs_that_are_over_by_then():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=300).repeat(30)
    rows = rng.normal(size=(9000, 1)) + 2.0 * labels[:, None]
    prompt, late = (Classifier("auto", label_delay=delay).test_then_train(rows, labels) == labels for delay in (0, 500))
    assert prompt[3000:].mean() > 0.97
    assert late[3000:].mean() > ((rows[:, 0] > 1) == labels)[3000:].mean() - 0.015


def test_with_late_labels_batches_and_saving_change_no_bit():
    records, pieces = messy_stream(0, 3000), Driver(learner="auto", label_delay=300)
    for first in range(0, 3000, 431):
        pieces.send(records[first : first + 431]).save_and_load()
    whole = Driver(learner="auto", label_delay=300).send(records)
    assert pieces.predictions == whole.predictions
    assert pieces.fingerprint() == whole.fingerprint()


def test_the_description_gives_most_weight_to_the_expert_that_knows():
    learner = shaped_learner("auto", [], 7)
    run_learner(learner, np.zeros((2000, 0)), np.arange(2000) % 7)
    experts = learner.describe(Names([], [], range(7)))["experts"]
    assert max(experts, key=lambda expert: expert["weight"])["expert"] == "next label"
