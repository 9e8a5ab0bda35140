import json

import pytest

from tests.broker.site import wait_for
from tests.kit import command
from tests.released.snapshots import N_ROWS, PIPELINES, configure, read_snapshot, rows_for


@pytest.mark.timeout(900)
def test_a_worker_goes_on_from_what_earlier_releases_left_in_kafka(site):
    configure(site, PIPELINES)
    for name in PIPELINES:
        tables, _ = read_snapshot(name)
        for topic, pairs in tables.items():
            site.create_input(1, topic, **{"cleanup.policy": "compact"})
            for key, value in pairs:
                site.producer.produce(topic, value, key)
        # Each stage's input is filled as far as it was read, with what would be rejected were it read again.
        for commit in (json.loads(pairs[0][1]) for topic, pairs in tables.items() if topic.endswith(".commits")):
            site.create_input(1, commit["input"])
            site.send([b"read"] * commit["watermark"], topic=commit["input"])
        site.send(rows_for(name, N_ROWS), topic=f"stored-{name}")
    worker = site.start()
    for name in PIPELINES:
        topic = f"stored-{name}.predictions"
        wait_for(lambda: "has stopped" in worker.log or len(site.read(topic)) == N_ROWS, 800)  # noqa: B023
        said, expected = [message["prediction"] for message in site.values(topic)], read_snapshot(name)[1]
        # A later release may learn otherwise, but it starts from the same model.
        assert (said[0] is not None or name == "late") and said[:3] == pytest.approx(expected[:3], abs=0.01), name
    wait_for(
        lambda: (
            json.loads(command("inspect", site.config, "stored-late", "--json").out)["partitions"][0]["labelled"]
            == N_ROWS
        )
    )
    assert not any(site.read(f"stored-{name}.rejected") for name in PIPELINES)
