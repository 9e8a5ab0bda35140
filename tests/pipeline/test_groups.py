import json
import pickle

import numpy as np
import pandas as pd
import pytest

import tideturn
from examples.generate import load
from tests.kit import Driver, command, messy_stream
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.groups import cache
from tideturn.pipeline.groups.cache import partition_of
from tideturn.pipeline.state import pack, unpack

GROUPED = {"group_by": "meter", "ignore": ["meter"]}


def meters(n_rows, n_meters):
    rng = np.random.default_rng(0)
    rows = zip(rng.integers(n_meters, size=n_rows).tolist(), rng.normal(size=n_rows).tolist(), strict=True)
    return [{"meter": f"m{meter}", "x": x, "label": (x > 0) ^ (meter % 3 == 0)} for meter, x in rows]


@pytest.mark.parametrize(
    "options",
    [
        {"learner": "vfdt", "lags": 1},
        {"max_full_groups": 2, "features": {"x": "zscore"}, "max_categories": 4},
        {"task": "regression", "max_full_groups": 2, "horizon": 2, "lags": [2, 7]},
        {"task": "regression", "learner": "linear", "label_delay": 3},
        {"task": "clustering", "learner": "kmeans", "settings": {"warm_up": 100}},
    ],
    ids=lambda options: "-".join(options),
)
def test_paging_batching_and_restarts_change_no_bit(options, monkeypatch):
    records, runs = messy_stream(3, 1200, options.get("task")), []
    for record in records:  # One group has a concept of its own.
        if isinstance(record, dict) and record.get("count") == 1 and type(record.get("x")) is float:
            record["x"] *= -1
    for step, memory in ((1200, 1e9), (37, 1)):
        monkeypatch.setattr(cache, "MEMORY_BYTES", memory)
        driver = Driver(group_by="count", **options)
        for first in range(0, len(records), step):
            driver.send(records[first : first + step])
            if first % 5 == 1:
                driver.save_and_load()
        runs.append((driver.predictions, driver.changes, driver.clusters, driver.pipeline.report()))
    assert runs[0] == runs[1] and runs[0][3]["groups"] == 5 and runs[0][3]["served_by_own"]
    assert {code for _, code, _ in driver.rejected} <= {"missing_group", "invalid_json", "not_a_number"}


@pytest.mark.parametrize("options", [{"learner": "vfdt"}, {"learner": "linear"}, {"max_full_groups": 0}], ids=str)
def test_a_new_group_is_served_by_the_shared_model_until_its_own_is_better(options):
    records = [*meters(3000, 6), {"meter": "new", "x": 2.0, "label": True}, {"x": 1}]
    result = tideturn.backtest(records, target="label", **GROUPED, **options)
    right = [said["prediction"] == record["label"] for said, record in zip(result.predictions, records, strict=False)]
    assert (result.predictions[-1]["group"], result.predictions[-1]["prediction"]) == ("new", True)
    assert result["served_accuracy"] == result["accuracy"] == pytest.approx(np.mean(right)) and np.mean(right) > 0.9
    assert (result["groups"], result["rejected_by_reason"]) == (7, {"missing_group": 1})


def test_limits_on_classes_and_categories_hold_for_each_group():
    rng = np.random.default_rng(0)
    pairs = zip(rng.integers(100, size=12_000).tolist(), rng.integers(3, size=12_000).tolist(), strict=True)
    records = [{"meter": meter, "item": f"{meter}/{kind}", "label": f"{meter}:{kind}"} for meter, kind in pairs]
    result = tideturn.backtest(records, target="label", learner="vfdt", **GROUPED)
    assert result["rejected"] == 0 and result["recent"]["accuracy"] > 0.99
    assert sum(len(message["probabilities"]) == 3 for message in result.predictions[-100:]) > 10


def test_a_missing_target_is_not_scored():
    records = [row | {"label": -999 if n % 10 == 0 else 2 * row["x"]} for n, row in enumerate(meters(2000, 4))]
    options = {"task": "regression", "learner": "linear", "missing_values": ["-999"]}
    assert tideturn.backtest(records, target="label", **options, **GROUPED)["served_mae"] < 0.02


def test_a_mistyped_column_is_refused_and_another_letter_case_is_not(tmp_path):
    pd.DataFrame(meters(100, 2)).to_csv(tmp_path / "in.csv", index=False)
    arguments = ["evaluate", tmp_path / "in.csv", "--learner", "vfdt", "--set", "group_by=Meter", "--target", "Label"]
    assert command(*arguments).status == 0
    assert "did you mean 'x'" in command(*arguments, "--ignore", "xx").err
    with pytest.raises(tideturn.ConfigError, match="did you mean 'x'"):
        tideturn.backtest(pd.DataFrame(meters(100, 2)), target="label", group_by="meter", ignore=["xx"])


def test_the_python_classes_keep_a_model_for_each_group():
    X = pd.DataFrame({"g": np.arange(400) % 2, "x": np.random.default_rng(0).normal(size=400)})
    model = pickle.loads(pickle.dumps(tideturn.Regressor("linear", group_by="g").fit(X, X.x * (2 * X.g - 1))))
    assert model.predict(pd.DataFrame({"g": [0, 1], "x": 1.0})) == pytest.approx([-1, 1], abs=0.01)
    assert model.predict_one({"g": 9, "x": 1.0}) is not None and model.report()["groups"] == 2


def test_the_small_default_is_no_less_accurate_on_the_load_example_than_a_whole_auto():
    options = {"task": "regression", "target": "kwh", "time": "at", "lags": [1, 24, 168]} | GROUPED
    small, whole = (tideturn.backtest(pd.DataFrame(load()["readings"]), **options, max_full_groups=n) for n in (0, 20))
    assert small["mae"] <= whole["mae"]


@pytest.mark.parametrize("learner", ["vfdt", "linear", "kmeans"])
def test_a_file_holds_all_groups_and_each_partition_takes_its_own(learner, tmp_path):
    records = [row | {"kind": "ab"[row["x"] > 0]} for row in meters(1500, 6)]
    options = {"task": "clustering", "warm_up": 100} if learner == "kmeans" else {}
    whole = tideturn.backtest(records, target="label", learner=learner, **GROUPED, **options).model
    whole.save(tmp_path / "all")
    parts = [
        Pipeline.restore(whole.__getstate__(), {}, owns=lambda name, p=p: partition_of(name, 2) == p) for p in (0, 1)
    ]
    assert sum(part.groups.counts.groups for part in parts) == 6
    assert [bool(part.groups.find("m3")) for part in parts] == [partition_of("m3", 2) == p for p in (0, 1)]
    shown = command("inspect", tmp_path / "all", "--group", "m3", "--save", tmp_path / "one", "--json")
    own = [record for record in records if record["meter"] == "m3"]
    assert json.loads(shown.out)["rows"] == len(own)
    one = tideturn.load(tmp_path / "one")
    assert [one.predict_one(record) for record in own] == [whole.predict_one(record) for record in own]


def test_idle_groups_follow_a_run_of_rollbacks():
    driver, kept = Driver(task="regression", learner="linear", **GROUPED), []

    def teach(slopes):
        for meter, slope in slopes.items():
            driver.send([{"meter": meter, "x": x % 7, "label": slope * (x % 7)} for x in range(3000)])
        driver.pipeline.state()
        driver.pipeline.groups.counts.generation += 1
        kept.append((pack(driver.pipeline.state()), answers()))

    def answers():
        return [p["prediction"] for p in driver.send([{"meter": meter, "x": 1} for meter in "abc"]).predictions[-3:]]

    def roll_back(checkpoint, look=True):
        (manifest, segments), then = kept[checkpoint]
        driver.pipeline.roll_back(unpack(manifest, segments.__getitem__))
        assert not look or answers() == then

    for slopes in ({"a": 1, "b": -1}, {"a": 2}, {"b": -3, "c": 5}, {"a": 4}):
        teach(slopes)
    for checkpoint in (2, 0, 3):
        roll_back(checkpoint)
    roll_back(1, look=False)
    teach({"c": 7})
    assert kept[-1][1][:2] == kept[1][1][:2]
    roll_back(3, look=False)
    roll_back(4)
