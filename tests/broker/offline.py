"""The oracle for a routed pipeline: its internal logs hold each source record once, and replay to its output."""

import contextlib
import tempfile
from pathlib import Path

import msgspec

from tests.broker.site import wait_for
from tideturn.config import load_config
from tideturn.pipeline.store import Store
from tideturn.stages.joiner import Joiner
from tideturn.stages.messages import Arrival, Parcel
from tideturn.stages.model import Server


def n_partitions(site, topic):
    return len(site.admin.list_topics(timeout=30).topics[topic].partitions)


def wait_until_drained(site, config):
    for stage in config.stages():
        wait_for(lambda: stage.topics.commits in site.admin.list_topics(timeout=30).topics)  # noqa: B023
        for partition in range(n_partitions(site, stage.topics.input)):
            if records := site.read(stage.topics.input, partition):
                place, last = (stage.topics.commits, partition), records[-1].offset()
                wait_for(lambda: any(commit["watermark"] > last for commit in site.values(*place)[-1:]), 600)  # noqa: B023


def assert_equals_offline_replay(site, name=None):
    """Returns the joiner's counts, if there is one."""
    config = load_config(site.config)[name or site.name]
    topics, counts = config.topics, None
    wait_until_drained(site, config)
    routed = [
        [msgspec.msgpack.decode(message.value(), type=Parcel) for message in site.read(topics.routed, partition)]
        for partition in range(n_partitions(site, topics.routed))
    ]
    with tempfile.TemporaryDirectory() as folder:
        if config.routing.joins:
            arrivals = [msgspec.msgpack.decode(message.value(), type=Arrival) for message in site.read(topics.merged)]
            logged = [(a.from_labels, a.partition, entry.offset) for a in arrivals for entry in a.entries]
            with contextlib.closing(Store(Path(folder, "joiner"))) as store:
                joiner = Joiner(store)
                joined, counts = [joiner.join(arrival) for arrival in arrivals], joiner.counts
            for owner, parcels in enumerate(routed):
                assert flattened(parcels) == flattened([each[owner] for each in joined if owner in each])
        else:
            logged = [
                (False, parcel.partition, offset)
                for parcels in routed
                for parcel in parcels
                for offset in parcel.offsets
            ]
        expected, rejected = [], set()
        for owner, parcels in enumerate(routed):
            with contextlib.closing(Store(Path(folder, str(owner)))) as store:
                server = Server.create(config.options, owner, store)
                expected += [line for parcel in parcels for line in server.serve(parcel).predictions]
    sources = {False: config.running.input} | ({True: config.routing.labels} if config.routing.labels else {})
    n_outputs = n_partitions(site, topics.predictions)
    for headers in (dict(m.headers()) for p in range(n_outputs) for m in site.read(topics.rejected, p)):
        rejected.add((headers["topic"].decode() != sources[False], int(headers["partition"]), int(headers["offset"])))
    sent = {
        (k, p, m.offset())
        for k, topic in sources.items()
        for p in range(n_partitions(site, topic))
        for m in site.read(topic, p)
    }
    assert len(set(logged)) == len(logged) and set(logged) | rejected == sent
    published = [message.value() for p in range(n_outputs) for message in site.read(topics.predictions, p)]
    assert sorted(published) == sorted(expected)
    return counts


def flattened(parcels):
    return [row for p in parcels for row in (*zip(p.offsets, p.values, p.tickets, strict=True), *p.lessons)]
