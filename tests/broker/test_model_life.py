import time

import numpy as np
import pandas as pd
import pytest

import tideturn
from tests.broker.site import wait_for
from tests.kit import Driver, command

VALUES = np.random.default_rng(0).normal(size=9000).round(4).tolist()
GOOD = [{"x": x, "label": "up" if x > 0 else "down"} for x in VALUES]
BAD = [{"x": x, "extra": "new", "label": "down" if x > 0 else "odd"} for x in VALUES]
PROBES = [{"x": 1.0}, {"x": -1.0}]


def probed(site):
    site.send(PROBES)
    site.wait_until_caught_up()
    return [
        (p["prediction"], round(max(p["probabilities"].values()), 9)) for p in site.values(site.topics.predictions)[-2:]
    ]


def test_a_pipeline_starts_from_a_trained_file(site):
    pd.DataFrame(GOOD[:2000]).to_csv(site.folder / "in.csv", index=False)
    assert (
        command("evaluate", site.folder / "in.csv", "--config", site.config, "--save", site.folder / "model").status
        == 0
    )
    site.add_pipeline(site.name, start_from=str(site.folder / "model"))
    site.create_input()
    site.send(GOOD[2000:3000])
    site.start()
    assert (
        site.wait_for_predictions(1000)
        == Driver(learner="vfdt").send(GOOD[:2000]).send(GOOD[2000:3000], range(1000)).predictions[2000:]
    )


def test_a_frozen_model_learns_nothing_through_a_crash_until_it_is_unfrozen(site):
    site.create_input()
    site.add_pipeline(site.name, 600)
    site.send(GOOD[:2000])
    worker = site.start()
    before = probed(site)
    assert command("freeze", site.config, site.name).status == 0
    site.send(BAD[:4000])
    assert probed(site) == before
    worker.crash()
    site.start()
    assert probed(site) == before
    assert "(frozen)" in command("inspect", site.config, site.name).out
    assert command("unfreeze", site.config, site.name).status == 0
    site.send(BAD)
    assert [label for label, _ in probed(site)] == ["down", "odd"]


def test_a_rollback_undoes_bad_labels_and_rewinds_no_output(site):
    site.create_input()
    site.add_pipeline(site.name, history_interval=0.1)
    site.send(GOOD[:2000])
    worker = site.start()
    before = probed(site)
    site.wait_until_caught_up(key="replay_from")
    moment = pd.Timestamp(time.time(), unit="s", tz="UTC").isoformat()
    site.send(BAD)
    assert probed(site) != before
    site.wait_until_caught_up(key="replay_from")
    worker.stop()
    assert "no checkpoint that early" in command("rollback", site.config, site.name, "--before", "2d").err
    assert command("rollback", site.config, site.name, "--before", moment).status == 0
    site.start("second disk")
    assert [label for label, _ in probed(site)] == ["up", "down"]
    assert [p["offset"] for p in site.values(site.topics.predictions)] == list(range(len(site.sent[0])))


def test_a_change_of_policy_holds_from_a_logged_offset_and_the_model_is_kept(site):
    site.create_input()
    site.add_pipeline(site.name, 600, learner="linear")
    site.send(GOOD[:3000])
    worker = site.start()
    before = probed(site)
    worker.crash()  # So that the replay has to be under the earlier policy.
    site.add_pipeline(site.name, 600, learner="linear", thresholds={"down": 1e-300}, ignore=["extra"], max_features=5)
    worker = site.start()
    worker.wait_for_log("from offset 3002 on, the new ignore, thresholds, max_features of the config")
    assert probed(site) == [("down", pytest.approx(chance, abs=0.01)) for _, chance in before]
    assert "other predictions" not in worker.log


@pytest.mark.parametrize("options", [{}, {"task": "clustering", "learner": "kmeans"}], ids=["groups", "clusters"])
def test_each_partition_starts_from_its_part_of_a_trained_file(site, options):
    rows = [row | {"shop": n % 6, "label": int((row["x"] > 0) ^ (n % 2 == 0))} for n, row in enumerate(GOOD)]
    options = options or {"group_by": "shop"}
    site.add_pipeline(site.name, ignore=["shop"], **options)
    pd.DataFrame(rows).to_csv(site.folder / "in.csv", index=False)
    command("evaluate", site.folder / "in.csv", "--config", site.config, "--save", site.folder / "model")
    site.add_pipeline(site.name, ignore=["shop"], start_from=str(site.folder / "model"), **options)
    site.create_input(2)
    probes = [{"x": 1.5, "shop": shop} for shop in range(6)]
    for partition in (0, 1):
        site.send(probes, partition)
    site.start()
    trained = tideturn.load(site.folder / "model")
    for message in site.wait_for_predictions(12, 2):
        first_id = 0 if "group" in message else message["partition"] * 10**9
        assert message["prediction"] == trained.predict_one(probes[message["offset"]]) + first_id


def test_a_slow_backlog_is_counted_in_rows_and_holds_up_neither_a_signal_nor_another_pipeline(site):
    site.create_input()
    site.create_input(1, f"{site.name}-b")
    site.add_pipeline(site.name, learner="tests.broker.test_model_life:Slow", group_by="shop")
    site.add_pipeline(f"{site.name}-b", input=f"{site.name}-b")
    site.send([row | {"shop": 1} for row in GOOD * 5])
    worker = site.start()
    worker.wait_for_log(f"{site.name}-b[0]: running from")
    # That is ten minutes' work, of which each message of the internal log holds seven seconds.
    wait_for(lambda: 30_000 < site.last_commit().get("progress", {}).get("lag", 0) < 60_000)
    site.send(GOOD[:10], topic=f"{site.name}-b")
    wait_for(lambda: len(site.read(f"{site.name}-b.predictions")) == 10, 30)
    worker.stop()
    assert "going back" not in worker.log


class Slow:
    def learn_one(self, x, y):
        time.sleep(0.007)

    def predict_one(self, x):
        return "up"
