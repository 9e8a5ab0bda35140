"""An outcome as the JSON messages that topics and files both carry."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import msgspec

from tideturn.pipeline.core import Outcome
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.tasks.base import Event

encode_lines = msgspec.json.Encoder(enc_hook=str).encode_lines


def prediction_lines(batch: Batch, outcome: Outcome, partition: int, offsets: Sequence[int]) -> bytes:
    return encode_lines(prediction_messages(batch, outcome, partition, offsets))


def prediction_messages(batch: Batch, outcome: Outcome, partition: int, offsets: Sequence[int]) -> list[Any]:
    """One for each accepted row."""
    messages: list[Any] = []
    for first, answers in outcome.answers:
        rows = slice(first, first + len(answers))
        messages += answers.messages(batch.ids[rows] if batch.ids else repeat(None), partition, offsets[rows])
    return messages


def event_lines(events: Sequence[Event], partition: int, offsets: Sequence[int]) -> bytes:
    """A line for each of an outcome's `changes` or `clusters`."""
    messages = []
    for row, fields in events:
        kind = {"kind": fields["kind"]} if "kind" in fields else {}
        messages.append(kind | {"partition": partition, "offset": offsets[row], "row": fields["row"]} | fields)
    return encode_lines(messages)
