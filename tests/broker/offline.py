"""Oracles for pipelines of several stages, which read only what is in Kafka."""

import json
from collections import Counter

import msgspec
import numpy as np

from tests.broker.site import wait_for
from tideturn.config import load_config
from tideturn.formats.decoder import JsonDecoder, Records
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.pace import finished
from tideturn.pipeline.spec import resolve
from tideturn.stages.messages import Lessons
from tideturn.stages.model import PLACE, ModelStage


def n_partitions(site, topic):
    return len(site.admin.list_topics(timeout=30).topics[topic].partitions)


def read_all(site, topic):
    return [message for partition in range(n_partitions(site, topic)) for message in site.read(topic, partition)]


def last_commit(site, topics, partition):
    return json.loads(commits[-1].value()) if (commits := site.read(topics.commits, partition)) else {}


def wait_until_drained(site, config):
    """Each stage has committed all that was in its input once the stages before it had, and each model its lessons."""
    stages = sorted(config.stages(), key=lambda stage: stage.role == "joiner")
    for topics, key in [(stage.topics, "input") for stage in stages] + [
        (config.topics, "lessons")
    ] * config.routing.joins:
        wait_for(lambda: topics.commits in site.admin.list_topics(timeout=30).topics)  # noqa: B023
        for partition in range(n_partitions(site, getattr(topics, key))):
            for last in site.read(getattr(topics, key), partition)[-1:]:
                wait_for(lambda: _position(last_commit(site, topics, partition), key) > last.offset(), 600)  # noqa: B023


def _position(commit, key):
    if key == "input":
        return commit.get("watermark") or 0
    return commit["cuts"][-1][1] if commit.get("cuts") else commit.get("lessons_from") or 0


def assert_equals_offline_replay(site, name=None):
    """For a routed pipeline: the models' log has each source record once, and replays to the output."""
    config = load_config(site.config)[name or site.name]
    topics, expected, logged = config.topics, [], []
    wait_until_drained(site, config)
    for owner in range(n_partitions(site, topics.routed)):
        stage = ModelStage(Pipeline(resolve(config.options), owner))
        decoder = JsonDecoder(stage.pipeline.spec, keep_bundles=False)
        for message in site.read(topics.routed, owner):
            records = msgspec.msgpack.decode(message.value(), type=Records)
            logged += [(records.partition, offset) for offset in records.offsets]
            for rows in decoder.decode(records):
                expected += finished(stage.process(rows)).predictions(config.spec.id)[1]
    assert sorted(logged) == [(m.partition(), m.offset()) for m in read_all(site, config.running.input)]
    assert sorted(message.value() for message in read_all(site, topics.predictions)) == sorted(expected)


def assert_each_label_was_learned_once(site, truths):
    """`truths` has, by id, each label that came in time. Returns the other lessons' labels, by id."""
    config = load_config(site.config)[site.name]
    topics, id_field = config.topics, config.spec.id
    wait_until_drained(site, config)
    ids = {(m.partition(), m.offset()): json.loads(m.value())[id_field] for m in read_all(site, config.running.input)}
    predicted = [json.loads(message.value()) for message in read_all(site, topics.predictions)]
    assert sorted((each["partition"], each["offset"], each["id"]) for each in predicted) == [
        (*k, v) for k, v in ids.items()
    ]
    taught = []
    for message in read_all(site, topics.lessons):
        lessons = msgspec.msgpack.decode(message.value(), type=Lessons)
        places = (np.frombuffer(reference, PLACE, 1)[0].item()[:2] for reference in lessons.references)
        taught += zip(map(ids.__getitem__, places), lessons.labels, strict=True)
    assert max(Counter(row for row, _ in taught).values()) == 1
    learned = {row: label for row, label in taught if row in truths}
    assert learned == truths if config.routing.default_label is None else learned.items() <= truths.items()
    return {row: label for row, label in taught if row not in truths}, len(learned)
