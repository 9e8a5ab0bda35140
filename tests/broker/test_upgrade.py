import json

import numpy as np
import pytest

from tests.broker.offline import wait_until_drained
from tests.broker.site import wait_for
from tests.kit import command
from tests.released import upgrades
from tests.released.upgrades import N_STEPS, PIPELINES, ROWS_PER_STEP, labels_of, predictions_of, rows_of, truth_of
from tideturn.config import load_config

ROWS = [row for step in range(N_STEPS) for row in rows_of(step)]
N_LABELS = sum(len(labels_of(step)) for step in range(N_STEPS))


def inspected(site, name):
    return json.loads(command("inspect", site.config, f"killed-{name}", "--json").out)


@pytest.mark.timeout(900)
def test_pipelines_that_were_killed_under_0_2_go_on_with_nothing_lost_or_repeated(site):
    topics, following = upgrades.read_snapshot()
    for topic, partitions in topics.items():
        is_table = topic.endswith((".commits", ".changelog", ".store", ".clusters"))
        site.create_input(len(partitions), topic, **{"cleanup.policy": "compact" if is_table else "delete"})
        for partition, pairs in enumerate(partitions):
            for key, value in pairs:
                site.producer.produce(topic, value, key, partition=partition)
        assert site.producer.flush(60) == 0
    upgrades.configure(site, 0.5)
    # The first worker dies half way through the upgrade, and two others then start together.
    site.start(fault=["after a commit", 4, "SIGKILL"]).wait(400)
    workers = [site.start(disk) for disk in "ab"]
    for name in PIPELINES:
        wait_for(lambda: len(predictions_of(site, name)) >= len(ROWS) or any("stopped" in w.log for w in workers), 400)  # noqa: B023
    for name in ("late", "defaults"):
        wait_until_drained(site, load_config(site.config)[f"killed-{name}"])
    said = {name: sorted(predictions_of(site, name), key=lambda message: message["id"]) for name in PIPELINES}
    for name, messages in said.items():
        assert [message["id"] for message in messages] == list(range(len(ROWS))), name
        assert not site.read(f"killed-{name}.rejected")
        unpredicted = slice((5 if name == "plain" else 3) * ROWS_PER_STEP, None)
        now, then = (
            [each[n] for n in range(len(ROWS))][unpredicted]
            for each in ([m["prediction"] for m in messages], following[name])
        )
        if PIPELINES[name].get("task") == "regression":
            # The very first answers come of the stored models, which a new model would take dozens of rows to match.
            assert np.abs(np.subtract(now, then))[:12].mean() < 0.3 > np.abs(np.subtract(now, then)).mean(), name
        elif name != "defaults":
            assert np.mean(np.equal(now, then)[:30]) > 0.9 < np.mean(np.equal(now, then)), name
    assert (
        np.mean([m["prediction"] == truth_of(row) for m, row in zip(said["late"], ROWS, strict=True)][unpredicted])
        > 0.95
    )

    def has_learned_all(name):
        described = inspected(site, name)
        counts, n_learned = described["labels"], sum(part["labelled"] for part in described["partitions"])
        if name == "late":
            return counts["joined"] == n_learned == N_LABELS and counts
        return counts["joined"] == N_LABELS and abs(n_learned - (len(ROWS) - 2000)) < 20 and counts

    for name in ("late", "defaults"):
        counts = wait_for(lambda: has_learned_all(name))  # noqa: B023
        assert counts["joined"] + counts["waiting"] + counts["expired"] + counts["defaulted"] == len(ROWS)
        assert counts["duplicate_rows"] == counts["duplicate_labels"] == counts["orphan_labels"] == 0
    assert sum(each["groups"] for each in inspected(site, "groups")["fleets"]) == 3
