"""An entity's rows, spread over the input's partitions, all reach its history: through a kill, and once it is added."""

import numpy as np
import pytest

from tests.broker.offline import assert_equals_offline_replay, read_all, wait_until_drained
from tests.kit import command
from tideturn.config import load_config

N_PARTITIONS, N_CARDS = 3, 40
OPTIONS = {"task": "regression", "learner": "linear", "id": "id", "time": "at", "calendar": False, "ignore": ["card"]}


def send_rounds(site, first, stop):
    """In a round each card pays once, on any partition. The label is its count of payments in the last hour.

    A round is predicted before the next is sent, since Kafka keeps no order between partitions.
    """
    rng, config = np.random.default_rng(0), load_config(site.config)[site.name]
    times = 1.7e9 + rng.integers(1, 2400, (stop, N_CARDS)).cumsum(axis=0)
    labels = []
    for turn in range(first, stop):
        counts = np.log1p((times[:turn] > times[turn] - 3600).sum(axis=0)).tolist()
        rows = [
            {"id": turn * N_CARDS + card, "at": times[turn, card], "card": card, "shop": card % 2, "label": count}
            for card, count in enumerate(counts)
        ]
        homes, labels = np.random.default_rng(turn).integers(N_PARTITIONS, size=N_CARDS), labels + counts
        for partition in range(N_PARTITIONS):
            site.send([row for row, home in zip(rows, homes, strict=True) if home == partition], partition)
        wait_until_drained(site, config)
    return labels


def latest_predictions(site, n_rows):
    said = {
        each["id"]: each["prediction"] for p in range(N_PARTITIONS) for each in site.values(site.topics.predictions, p)
    }
    assert len(said) == len(read_all(site, site.topics.predictions)) == len(read_all(site, site.name))
    return [said[row] for row in sorted(said)[-n_rows:]]


@pytest.mark.parametrize("options", [{}, {"group_by": "shop"}], ids=["by-entity", "groups"])
def test_histories_are_whole_across_partitions_and_a_kill(site, options):
    site.create_input(N_PARTITIONS)
    site.add_pipeline(site.name, entities=["card"], **OPTIONS, **options)
    worker = site.start()
    worker.wait_for_log("running from")
    send_rounds(site, 0, 5)
    worker.crash()
    site.start("second disk")
    labels = send_rounds(site, 5, 6)
    assert latest_predictions(site, len(labels)) == pytest.approx(labels, abs=0.05)
    assert_equals_offline_replay(site)


def test_adding_entities_stops_a_pipeline_until_a_reset_that_keeps_its_models(site):
    site.create_input(N_PARTITIONS)
    site.add_pipeline(site.name, **OPTIONS)
    worker = site.start()
    send_rounds(site, 0, 1)
    worker.stop()
    site.add_pipeline(site.name, entities=["card"], **OPTIONS)
    assert (refused := site.start()).wait(90) == 2 and "--keep-model" in refused.log
    assert command("reset", site.config, site.name, "--keep-model").status == 0
    worker = site.start()
    send_rounds(site, 1, 2)
    assert None not in latest_predictions(site, N_CARDS)
    worker.wait_for_log("the new entities of the config will hold")
    worker.stop()
    site.add_pipeline(site.name, entities=["card", "shop"], **OPTIONS)
    assert (refused := site.start()).wait(90) == 2 and "new name" in refused.log
