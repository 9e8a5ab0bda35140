import json

import pytest

from tests.broker.site import wait_for
from tests.released.snapshots import N_ROWS, PIPELINES, configure, read_snapshot, rows_for
from tideturn.config import load_config


@pytest.mark.timeout(900)
def test_a_worker_goes_on_from_what_earlier_releases_left_in_kafka(site):
    configure(site, PIPELINES)
    for name in PIPELINES:
        tables, _ = read_snapshot(name)
        for topic, pairs in tables.items():
            site.create_input(1, topic, **{"cleanup.policy": "compact"})
            for key, value in pairs:
                site.producer.produce(topic, value, key)
        # Each stage's input is filled to its watermark with what would be rejected, were it read again.
        for stage in load_config(site.config)[f"stored-{name}"].stages():
            site.create_input(1, stage.topics.input)
            site.send([b"read"] * json.loads(tables[stage.topics.commits][0][1])["watermark"], topic=stage.topics.input)
        site.send(rows_for(name, N_ROWS), topic=f"stored-{name}")
    worker = site.start()
    for name in PIPELINES:
        topic = f"stored-{name}.predictions"
        wait_for(lambda: "has stopped" in worker.log or len(site.read(topic)) == N_ROWS, 800)  # noqa: B023
        said, expected = [message["prediction"] for message in site.values(topic)], read_snapshot(name)[1]
        # A later release may learn otherwise, but it starts from the same model.
        assert (said[0] is not None or name == "late") and said[:3] == pytest.approx(expected[:3], abs=0.01), name
    wait_for(lambda: site.values("tideturn.stored-late.commits")[-1].get("progress", {}).get("scored") == N_ROWS)
    assert not any(site.read(f"stored-{name}.rejected") for name in PIPELINES)
