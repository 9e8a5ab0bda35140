"""What an operator may change while the model is kept: its policy, and whether it learns."""

import numpy as np
import pytest

from tests.kit import Driver, messy_stream
from tideturn import ConfigError
from tideturn.learners.registry import LEARNERS
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.decoding import MessageReader
from tideturn.pipeline.state import pack, unpack

VALUES = np.random.default_rng(0).normal(size=6000).tolist()
ROWS = [{"x": x, "code": n % 3, "leak": x > 0, "label": x > 0} for n, x in enumerate(VALUES)]


def amended(driver, **options):
    driver.pipeline = Pipeline.restore(driver.pipeline.state(), options)
    driver.reader = MessageReader(driver.pipeline.spec)
    return driver


def answers(driver, records):
    said = driver.send(records).predictions[-len(records) :]
    return [{key: value for key, value in message.items() if key != "offset"} for message in said]


@pytest.mark.parametrize("group_by", [None, "code"])
def test_a_threshold_takes_effect_and_the_model_is_kept(group_by):
    driver, probes = Driver(learner="linear", ignore=["leak"], group_by=group_by).send(ROWS), [{"x": -0.02, "code": 1}]
    (before,) = answers(driver, probes)
    (after,) = answers(amended(driver, thresholds={"true": 0.001}), probes)
    assert (before["prediction"], after["prediction"]) == (False, True)
    assert after["probabilities"] == pytest.approx(before["probabilities"], abs=0.02)


def test_an_ignored_field_is_no_longer_read_and_its_going_is_no_event():
    driver = amended(Driver(learner="vfdt").send(ROWS), ignore=["leak"])
    assert answers(driver, [{"x": 1, "leak": True}]) == answers(driver, [{"x": 1, "leak": False}])
    assert driver.send(ROWS).pipeline.report()["recent"]["accuracy"] > 0.9
    assert not [event for event in driver.changes if event["kind"] == "sampling"]


@pytest.mark.parametrize("group_by", [None, "shop"])
def test_a_field_can_change_its_type_or_its_rule(group_by):
    rows = [{"shop": "s", "x": x, "code": n % 3, "label": 2 * x + 5 * (n % 3 == 1)} for n, x in enumerate(VALUES)]
    driver = Driver(task="regression", learner="linear", group_by=group_by, numeric=["code"]).send(rows[:500])
    assert driver.send([rows[0] | {"code": "A7"}]).rejected[-1][1] == "not_a_number"
    amended(driver, categorical=["code"]).send([rows[0] | {"code": "A7"}])
    assert len(driver.rejected) == 1 and driver.predictions[-1]["prediction"] == pytest.approx(2 * VALUES[0], abs=2.5)
    assert driver.send(rows).pipeline.report()["recent"]["mae"] < 0.1
    amended(driver, features={"x": "zscore"}, lags=2).send(rows).save_and_load()
    assert driver.send(rows).pipeline.report()["recent"]["mae"] < 0.1


def test_limits_can_be_raised():
    driver = Driver(learner="vfdt", max_features=3, max_classes=2, max_categories=3).send(ROWS[:500])
    wider = [{"x": 0.0, "tag": f"t{n % 9}", "label": f"c{n % 9}"} for n in range(900)]
    assert {code for _, code, _ in driver.send(wider[:2]).rejected} == {"too_many_classes"}
    assert "tag" not in driver.pipeline.schema.features and "max_features" in driver.pipeline.warnings()[0]
    amended(driver, max_features=10, max_classes=20, max_categories=20).send(wider)
    assert len(driver.rejected) == 2 and driver.predictions[-1]["prediction"] == "c8"
    assert len(amended(driver, max_categories=2).send(wider).pipeline.schema.categories["tag"]) == 9


def test_the_sensitivity_can_change():
    rng = np.random.default_rng(1)
    rows = [{"x": x, "label": (x > 0) ^ (rng.random() < 0.1 + 0.04 * (n > 4000))} for n, x in enumerate(VALUES)]
    drivers = [Driver(learner="vfdt", rows_between_false_alarms=1e15).send(rows[:3000]) for _ in range(2)]
    amended(drivers[1], rows_between_false_alarms=1000)
    assert [bool(driver.send(rows[3000:]).changes) for driver in drivers] == [False, True]


@pytest.mark.parametrize("key", [{"task": "regression"}, {"learner": "linear"}, {"target": "x"}, {"group_by": "code"}])
def test_what_is_predicted_and_by_which_learner_cannot_change(key):
    with pytest.raises(ConfigError, match=f"{next(iter(key))} is set to"):
        amended(Driver(learner="knn").send(ROWS[:10]), **key)


EACH_LEARNER = [(task, name, None) for task, names in LEARNERS.items() for name in names]


@pytest.mark.parametrize(("task", "learner", "group_by"), EACH_LEARNER + [(task, "auto", "count") for task in LEARNERS])
def test_a_frozen_answer_does_not_move_and_a_rollback_brings_it_back(task, learner, group_by):
    options = {"task": task, "learner": learner, "features": {"x": "zscore"}, "max_categories": 8, "group_by": group_by}
    driver = Driver(**options).send(messy_stream(1, 1500, task))
    probes = [{"x": 1.0, "count": 1, "colour": colour} for colour in ("c0", "c1", "c5")]
    later = [{"x": 50 + x, "count": 1, "colour": f"new{n // 50}", "label": n % 2} for n, x in enumerate(VALUES[:1500])]
    driver.pipeline.task.set_frozen(True)
    before = [(said["prediction"], said.get("distance")) for said in answers(driver, probes)]
    driver.pipeline.state()
    if group_by:
        driver.pipeline.groups.counts.generation += 1
    manifest, segments = pack(driver.pipeline.state())
    chances = [said.get("probabilities", {}) for said in answers(driver, probes)]
    driver.send([row | {"extra": 1} for row in later]).save_and_load()
    for said, then, earlier_chances in zip(answers(driver, probes), before, chances, strict=True):
        assert (said["prediction"], said.get("distance")) == then
        assert said.get("probabilities", {}).items() >= earlier_chances.items()
    driver.pipeline.task.set_frozen(False)
    assert answers(driver.send(later), probes) and driver.pipeline.report()["rejected"] < 200
    driver.pipeline.roll_back(unpack(manifest, segments.__getitem__))
    driver.pipeline.task.set_frozen(True)
    assert [(said["prediction"], said.get("distance")) for said in answers(driver, probes)] == before


def test_a_frozen_forecast_is_scored():
    driver = Driver(task="regression", learner="linear", horizon=3, lags=2).send([{"label": n % 5} for n in range(500)])
    driver.pipeline.task.set_frozen(True)
    scored = driver.pipeline.task.totals().scored
    assert driver.send([{"label": n % 5} for n in range(500)]).pipeline.task.totals().scored == scored + 500


def test_a_frozen_model_rolls_back_past_a_new_class_while_rows_wait():
    driver = Driver(learner="linear", label_delay=10).send(ROWS[:500])
    manifest, segments = pack(driver.pipeline.state())
    driver.send([row | {"label": "odd"} for row in ROWS[:50]]).pipeline.task.set_frozen(True)
    driver.pipeline.roll_back(unpack(manifest, segments.__getitem__))
    assert [said["prediction"] for said in answers(driver, ROWS[:30])] == [row["label"] for row in ROWS[:30]]


def test_lags_follow_their_target_to_another_name():
    driver = Driver(task="regression", learner="linear", lags=4).send([{"label": n % 5} for n in range(500)])
    driver.pipeline = Pipeline.restore(driver.pipeline.state(), {"target": "kwh"}, exempt=["target"])
    driver.reader = MessageReader(driver.pipeline.spec)
    said = [each["prediction"] for each in answers(driver, [{"kwh": n} for n in range(5)])]
    assert said == pytest.approx(range(5), abs=0.01)
