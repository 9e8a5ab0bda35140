"""Row weights, for every supervised learner and by every way in."""

import json

import numpy as np
import pandas as pd
import pytest

import tideturn
from tests.kit import Driver, command
from tests.pipeline.test_policy import amended
from tideturn import BadRecordError, Classifier, Regressor
from tideturn.learners.registry import LEARNERS

each_learner = pytest.mark.parametrize(
    ("task", "learner"), [(task, name) for task in ("classification", "regression") for name in LEARNERS[task]]
)
X = np.random.default_rng(0).normal(size=(6000, 1))
Y = (X[:, 0] > 0).astype(int)
# On these rows, which are the fewer, the label is the true one. On the others it is the opposite.
IS_TRUE = np.random.default_rng(1).random(len(X)) < 0.4
CONTESTED = np.where(IS_TRUE, Y, 1 - Y)


def new(task, learner, **options):
    return (Classifier if task == "classification" else Regressor)(learner, **options)


def answers(model):
    return getattr(model, "predict_proba", model.predict)(X[:200]).tolist()


@each_learner
def test_a_row_of_weight_0_is_as_one_with_no_label_and_equal_weights_change_nothing(task, learner):
    is_kept = IS_TRUE[:3000] | (np.arange(3000) < 10)
    labels = np.where(is_kept, Y[:3000], 1 - Y[:3000])
    weighed = new(task, learner).partial_fit(X[:3000], labels, sample_weight=0.3 * is_kept)
    plain = new(task, learner).partial_fit(X[:3000], np.where(is_kept, labels, None))
    assert answers(weighed) == answers(plain)


@each_learner
def test_heavy_rows_win(task, learner):
    model = new(task, learner).partial_fit(X, CONTESTED, sample_weight=np.where(IS_TRUE, 20, 1))
    assert np.mean((model.predict(X[:500]) > 0.5) == Y[:500]) > 0.8


@pytest.mark.parametrize("learner", ["boost", "linear"])
@pytest.mark.parametrize("label_delay", [0, 5])
def test_the_key_sample_weight_and_w_are_the_same(learner, label_delay):
    weights, labels = np.where(IS_TRUE, 20, 1)[:300], CONTESTED[:300].tolist()
    rows = [{"0": x} for x in X[:300, 0].tolist()]
    by_argument, by_row = (Classifier(learner, label_delay=label_delay) for _ in range(2))
    by_argument.partial_fit(rows, labels, sample_weight=weights)
    for row, label, weight in zip(rows, labels, weights, strict=True):
        by_row.learn_one(row, label, w=weight)
    by_key = Classifier(learner, label_delay=label_delay, weight="worth")
    by_key.partial_fit([row | {"worth": weight} for row, weight in zip(rows, weights, strict=True)], labels)
    assert answers(by_argument) == answers(by_row) == answers(by_key)
    assert [field["name"] for field in by_key.describe()["fields"]] == ["0"]


@pytest.mark.parametrize("learner", ["auto", "linear"])
def test_a_late_label_is_learned_with_its_rows_weight(learner):
    rows = pd.DataFrame({"id": range(len(X)), "at": 1.7e9 + np.arange(len(X)), "0": X[:, 0]})
    labels = rows[["id"]].assign(at=rows["at"] + 50, label=CONTESTED)
    options = {"target": "label", "id": "id", "time": "at", "calendar": False, "label_wait": "1h", "weight": "worth"}
    result = tideturn.backtest(rows.assign(worth=np.where(IS_TRUE, 20, 1)), labels, learner=learner, **options)
    assert np.mean([said["prediction"] for said in result.predictions[-500:]] == Y[-500:]) > 0.8


ROWS = [{"x": X[n, 0], "worth": 2000 if IS_TRUE[n] else 1000, "label": int(Y[n])} for n in range(400)]


def test_rows_that_waited_from_before_the_first_weight_count_alike_in_any_batch():
    whole, single = (amended(Driver(learner="linear", label_delay=9).send(ROWS[:50]), weight="worth") for _ in range(2))
    for row in ROWS[50:100]:
        single.send([row])
    assert whole.send(ROWS[50:100]).fingerprint() == single.fingerprint()


def test_learning_goes_on_at_full_speed_once_the_key_is_dropped():
    driver = amended(Driver(learner="linear", weight="worth").send(ROWS[:100]), weight=None, ignore=["worth"])
    driver.send([row | {"label": 1 - row["label"]} for row in ROWS * 3])
    assert driver.send([{"x": 2}]).predictions[-1]["prediction"] == 0


def test_each_learner_in_a_comparison_gets_the_same_weights(tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "in.csv", index=False)
    arguments = ["evaluate", tmp_path / "in.csv", "--target", "label", "--set", "weight=worth", "--json"]
    alone = json.loads(command(*arguments, "--learner", "linear").out)
    assert alone == json.loads(command(*arguments, "--learner", "vfdt", "--learner", "linear").out)["learners"][1]


def test_a_missing_weight_is_1_and_a_bad_one_raises():
    options = {"learner": "linear", "weight": "worth", "missing_values": ["-999"]}
    gaps, ones = ([row | {"worth": worth} for row in ROWS[:20]] + ROWS[:20] for worth in (-999, 1))
    assert Driver(**options).send(gaps).fingerprint() == Driver(**options).send(ones).fingerprint()
    with pytest.raises(BadRecordError, match="row 1: the weight -2"):
        Classifier("linear").partial_fit(X[:2], Y[:2], sample_weight=[1, -2])
