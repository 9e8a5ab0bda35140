"""What tests of several layers share."""

import contextlib
import io
import json
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np

from tideturn.cli.main import main
from tideturn.formats.decoder import JsonDecoder, Records
from tideturn.learners.base import Shape
from tideturn.learners.registry import create_learner
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.decoding import MessageReader
from tideturn.pipeline.messages import encode_lines, event_message, prediction_messages
from tideturn.pipeline.pace import finished
from tideturn.pipeline.spec import resolve
from tideturn.pipeline.state import pack, unpack
from tideturn.stages.model import ModelStage


def encoded(records):
    return [r if r is None or isinstance(r, bytes) else json.dumps(r).encode() for r in records]


def records_of(columns):
    names = [name for name in columns if name != "concept"]
    return [dict(zip(names, row, strict=True)) for row in zip(*(columns[n].tolist() for n in names), strict=True)]


def as_published(messages):
    return list(map(json.loads, encode_lines(messages).splitlines()))


class Driver:
    """Pushes messages through a real pipeline and collects what would be published."""

    def __init__(self, partition=0, **options):
        self.pipeline = Pipeline(resolve({"target": "label"} | options), partition)
        self.partition = partition
        self.reader = MessageReader(self.pipeline.spec)
        self.predictions, self.changes, self.clusters, self.rejected = [], [], [], []

    def send(self, records, offsets=None):
        offsets = offsets or range(self.pipeline.rows, self.pipeline.rows + len(records))
        batch = self.reader.read(encoded(records))
        outcome = self.pipeline.process(batch)
        ids = batch.values_of(self.pipeline.spec.id) if self.pipeline.spec.id else None
        self.predictions += as_published(prediction_messages(outcome, ids, self.partition, offsets))
        for published, events in ((self.changes, outcome.changes), (self.clusters, outcome.clusters)):
            published += as_published([event_message(fields, self.partition, offsets[row]) for row, fields in events])
        self.rejected += [(offsets[row], fault.code, fault.detail) for row, fault in outcome.rejected]
        return self

    def save_and_load(self):
        manifest, segments = pack(self.pipeline.state())
        self.pipeline = Pipeline.restore(unpack(manifest, segments.__getitem__), {})
        self.reader = MessageReader(self.pipeline.spec)

    def fingerprint(self):
        """Equal only if every bit of the state is."""
        return pack(self.pipeline.state())[0]

    def model_fingerprint(self):
        """The same, without the counts of rows and rejections."""
        state = self.pipeline.state()
        return pack(state._replace(metadata=state.metadata["schema"]))[0]


def served(stage, messages, first=0):
    """What a model stage puts out for these messages: its predictions' values, and its rejections."""
    records = Records(0, list(range(first, first + len(messages))), [None] * len(messages), encoded(messages))
    outputs = [finished(stage.process(rows)) for rows in JsonDecoder(stage.pipeline.spec, True).decode(records)]
    predictions = [value for output in outputs for value in output.predictions(stage.pipeline.spec.id)[1]]
    return predictions, [rejection for output in outputs for rejection in output.rejected]


def model_stage(**options):
    return ModelStage(Pipeline(resolve({"target": "label"} | options)))


def messy_stream(seed, n_rows, task=None):
    """Every awkward thing at once: late fields, categories and classes, gaps, nesting, bad rows and a change."""
    rng, records = np.random.default_rng(seed), []
    for row in range(n_rows):
        x, z = rng.normal(size=2).round(3).tolist()
        colour = f"c{rng.integers(2 + row * 8 // n_rows)}"
        label = "a" if (x > 0) ^ (colour == "c1") ^ (row > n_rows * 0.6) else "b"
        record = {"x": x, "colour": colour, "count": int(rng.integers(5)), "label": label}
        if row > n_rows // 4:
            record |= {"late": z, "flag": bool(z > 0), "token": f"t{rng.integers(600)}"}
        if row > n_rows // 3 and z > 1:
            record["label"] = 3
        if row > n_rows * 0.9:
            record["nested"] = {"inner": [x, z]}
        if task == "regression":
            record["label"] = {"a": 5, "b": -5, 3: 0}[record["label"]] + x
        chance = rng.random()
        if chance < 0.1:
            del record[str(rng.choice(list(record)))]
        elif chance < 0.11:
            record["x"] = [None, "NA", "", "0.5", "oops", float("nan")][rng.integers(6)]
        records.append(b"{broken" if chance > 0.998 else record)
    return records


def shaped_learner(name, n_values, n_classes, **settings):
    learner = create_learner("classification", name, settings)
    learner.reshape(Shape(tuple(n_values), n_classes))
    return learner


def run_learner(learner, rows, labels):
    probabilities = np.empty((len(rows), learner.shape.n_classes))
    learner.run(np.array(rows, np.float64, order="C"), np.array(labels, np.int64), probabilities)
    return probabilities


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    """Run a tideturn command in this process. A traceback would fail the test."""
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["tideturn", *map(str, arguments)]),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            status = exit.code or 0
    return Finished(status, out.buffer.getvalue().decode(), err.getvalue())


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
