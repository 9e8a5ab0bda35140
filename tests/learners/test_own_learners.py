import json
import subprocess
import sys

import numpy as np
import pytest
from river import compose, linear_model, naive_bayes, preprocessing, tree

import tideturn
from tests.kit import Driver, command, encoded, records_of
from tideturn.generators import Stream
from tideturn.learners.base import UNLABELLED, ClassLearner, resized

HERE = "tests.learners.test_own_learners"
TREE = "river.tree:HoeffdingAdaptiveTreeClassifier"


class Majority(ClassLearner):
    counts = np.zeros(0)

    def reshape(self, shape):
        self.shape, self.counts = shape, resized(self.counts, shape.n_classes)

    def run(self, rows, labels, probabilities):
        for label, out in zip(labels, probabilities, strict=True):
            out[:] = (self.counts + 1) / (self.counts + 1).sum()
            if label != UNLABELLED:
                self.counts[label] += 1

    def describe(self, names):
        return {"counts": self.counts.tolist()}

    def state(self):
        return {"counts": self.counts}

    def restore(self, arrays):
        self.counts = arrays["counts"]


def scaled_line(l2=0.0):
    return compose.Select("x1", "x2") | preprocessing.StandardScaler() | linear_model.LinearRegression(l2=l2)


def test_a_river_model_predicts_as_it_does_alone_through_a_restore():
    rows = records_of(Stream("stagger", period=700, noise=0.1).columns(2000))
    driver = Driver(learner=TREE, settings={"seed": 1, "grace_period": "50"}).send(rows[:900])
    driver.save_and_load()
    model, expected = tree.HoeffdingAdaptiveTreeClassifier(seed=1, grace_period=50), []
    for row in rows:
        x = {name: row[name] for name in sorted(row) if name != "label"}
        expected.append(model.predict_proba_one(x).get(1, 0))
        model.learn_one(x, row["label"])
    chances = [message["probabilities"].get("1", 0) for message in driver.send(rows[900:]).predictions]
    assert chances[50:] == pytest.approx(expected[50:]) and driver.changes


def test_a_function_may_build_the_model_and_a_subclass_may_be_the_learner(tmp_path):
    rows = [row | {"label": row["x1"] - row["x2"]} for row in records_of(Stream("sea").columns(1500))]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(encoded(rows)))
    options = "--task", "regression", "--learner", f"{HERE}:scaled_line", "--learner", "linear", "--set", "l2=1e-9"
    finished = command("evaluate", tmp_path / "in.jsonl", "--target", "label", *options, "--json")
    assert json.loads(finished.out)["learners"][0]["recent"]["r2"] > 0.99
    model = tideturn.Classifier(f"{HERE}:Majority")
    for label in "abbbabbb":
        model.learn_one({"x": 1.0}, label)
    assert model.predict_proba_one({"x": 1.0}) == {"a": 0.3, "b": 0.7}


def test_a_stored_model_alone_runs_no_code(tmp_path):
    name = f"{naive_bayes.__name__}:GaussianNB"
    tideturn.Classifier(name).partial_fit([[1], [2]], [0, 1]).save(tmp_path / "model")
    script = (
        "import sys, tideturn\n"
        "try: tideturn.load(sys.argv[1])\n"
        "except tideturn.ConfigError as error: print(error, 'river' in sys.modules)\n"
        "print(tideturn.load(sys.argv[1], sys.argv[2]).report()['rows'])"
    )
    said = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model", name], text=True)
    assert said.endswith("If you trust it, name that as the learner. False\n2\n")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tideturn.Classifier("nowhere:Model"), "PYTHONPATH"),
        (lambda: tideturn.Classifier(TREE, grace_priod=1), "did you mean 'grace_period'"),
        (lambda: tideturn.Regressor(f"{HERE}:Majority"), "no RegressionLearner"),
        (lambda: tideturn.Clusterer("river.cluster:KMeans"), "no ClusterLearner"),
        (lambda: tideturn.Classifier("river.stats:Mean"), "no River model"),
        (lambda: tideturn.Regressor(f"{HERE}:scaled_line").learn_one({"x1": "red"}, 1), "scaled_line raised"),
    ],
)
def test_a_mistake_names_its_cause(call, cause):
    with pytest.raises(tideturn.TideturnError, match=cause):
        call()


class Echo:
    """A River model that keeps what it was taught."""

    def __init__(self):
        self.seen = []

    def learn_one(self, x, y):
        self.seen.append((x, y))

    def predict_one(self, x):
        return None


@pytest.mark.parametrize("delay", [0, 300])
def test_a_river_model_gets_the_real_values_of_text_and_of_rare_categories(delay):
    records = [{"text": f"{'word ' * 30}{row}", "zip": 1000 + row, "x": 0.5} for row in range(900)]
    driver = Driver(learner=f"{__name__}:Echo", categorical=["zip"], label_delay=delay)
    for first in range(0, len(records), 200):
        driver.send([record | {"label": "a"} for record in records[first : first + 200]])
        driver.save_and_load()
    expected = [(record | {"zip": str(record["zip"])}, "a") for record in records]
    assert driver.pipeline.task.learner._model.seen == expected[: len(records) - delay]
