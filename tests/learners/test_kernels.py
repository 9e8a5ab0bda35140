"""A short run through every learner's kernels and the pipeline's, which `make test-bounds` repeats with checks on.

With those, each call of a kernel also checks its types. So every test mixes the ways in which rows can reach one.
"""

import numpy as np
import pytest

from tests.kit import Driver, encoded, messy_stream
from tideturn import Classifier, Clusterer, Regressor
from tideturn.learners.registry import LEARNERS
from tideturn.pipeline.pace import finished
from tideturn.stages.clock import Clock
from tideturn.stages.labels import JoinFields

N_ROWS = 3000
MODELS = {"classification": Classifier, "regression": Regressor, "clustering": Clusterer}
# Each process compiles for itself, so tests that share kernels stay together, in two groups of about equal work.
CLASSIFIERS, OTHERS = pytest.mark.xdist_group("classifier-kernels"), pytest.mark.xdist_group("other-kernels")


def case(task, learner, **options):
    marks = CLASSIFIERS if task == "classification" or learner in ("auto", "boost") else OTHERS
    marks = OTHERS if learner in ("cvfdt", "sea", "wce", "repro", "rules") else marks
    name = "-".join([task, learner, *options])
    return pytest.param({"task": task, "learner": learner} | options, marks=marks, id=name)


def run_in_every_way(**options):
    records, driver = messy_stream(4, N_ROWS, options["task"]), Driver(**options)
    for part in (records[:1], records[1:1500], records[1500:1501], records[1501:2900]):
        driver.send(part).save_and_load()
        driver.pipeline.predict(driver.reader.read(encoded(records[-3:])))
    driver.send(records[2900:]).pipeline.describe()
    assert len(driver.predictions) + len(driver.rejected) == N_ROWS


@pytest.mark.parametrize("options", [case(task, name) for task, names in LEARNERS.items() for name in names])
def test_a_learner_takes_batches_queries_and_dicts(options):
    run_in_every_way(**options)
    if options["task"] != "clustering":
        run_in_every_way(**options, label_delay=400)
    model = MODELS[options["task"]](options["learner"])
    for row in range(20):
        model.learn_one({"x": float(row), "colour": "red"}, row % 2)
        model.predict_one({"x": float(row), "colour": "red"})
    model.partial_fit([{"x": 1.0}, {"x": 2.0}], [0, 1]).predict([{"x": 1.0}])


FIELDS = {"features": {"x": "zscore", "count": "range", "late": "log"}}
GROUPS = {"group_by": "colour", "max_full_groups": 2}


@pytest.mark.parametrize(
    "options",
    [
        case("classification", "linear", lags=2, **FIELDS),
        case("classification", "auto", label_delay=100, **GROUPS),
        case("regression", "linear", lags=2, horizon=100, **FIELDS),
        case("regression", "linear", lags=2, **FIELDS, **GROUPS),
        case("regression", "compact", **GROUPS),
        case("clustering", "kmeans", **GROUPS),
        case("regression", "linear", entities=["token", "count"], max_entities=20),
    ],
)
def test_the_pipeline_takes_series_scalings_and_groups(options):
    run_in_every_way(**options)


@OTHERS
def test_separate_clouds_are_grouped():
    points = np.random.default_rng(0).normal(size=(N_ROWS, 2)) + 20 * (np.arange(N_ROWS) % 3)[:, None]
    assert len(set(Clusterer("clustream").partial_fit(points).predict(points[:3]))) == 3


@OTHERS
def test_a_series_takes_late_labels():
    driver = Driver(task="regression", learner="linear", lags=2, late_labels=True, id="id")
    outcome = driver.pipeline.process(driver.reader.read(encoded([{"x": row} for row in range(50)])))
    tickets = [ticket for _, answers in outcome.answers for ticket in answers.tickets]
    labels = driver.reader.read(encoded([{"label": 2 * row} for row in range(50)]))
    assert not JoinFields(driver.pipeline.spec).labels(labels)[1]
    finished(driver.pipeline.learn_pending(tickets, labels))
    assert driver.pipeline.task.labelled == 50


@OTHERS
def test_histories_and_lags_take_times_in_any_order():
    options = {"lags": ["1m", "5m"], "horizon": "1m", "entities": ["card"], "late_labels": True, "id": "id"}
    driver, rng = Driver(task="regression", learner="linear", time="at", **options), np.random.default_rng(0)
    rows = [{"at": 1.7e9 + n + rng.normal(0, 9) if n % 50 else None, "card": n % 3, "x": 0.5} for n in range(N_ROWS)]
    for part in (rows[:1], rows[1:]):
        driver.pipeline.predict(driver.reader.read(encoded(part)))
        outcome = driver.pipeline.process(driver.reader.read(encoded(part)))
        tickets = [ticket for _, answers in outcome.answers for ticket in answers.tickets]
        finished(driver.pipeline.learn_pending(tickets, driver.reader.read(encoded([{"label": 1}] * len(part)))))
    assert driver.pipeline.task.labelled > N_ROWS / 4


@OTHERS
def test_the_clock_takes_stray_times():
    times = [0.0, 1.0, float("nan"), *range(10**6, 10**6 + 50), -5.0]
    assert len(Clock({}).advance(0, 0, times, 2.0, 10.0)) == len(times)
