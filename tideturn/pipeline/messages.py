"""An outcome as the JSON messages that topics and files both carry."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import msgspec

from tideturn.pipeline.core import Outcome

encode_lines = msgspec.json.Encoder(enc_hook=str).encode_lines


def prediction_messages(
    outcome: Outcome, ids: Sequence[Any] | None, partition: int, offsets: Sequence[int]
) -> list[Any]:
    """One for each row that was answered."""
    messages: list[Any] = []
    for first, answers in outcome.answers:
        rows = slice(first, first + len(answers))
        groups = outcome.groups and outcome.groups[rows]
        messages += answers.messages(ids[rows] if ids else repeat(None), partition, offsets[rows], groups)
    return messages


def event_message(fields: dict[str, Any], partition: int, offset: int) -> dict[str, Any]:
    """For one of an outcome's `changes` or `clusters`."""
    kind = {"kind": fields["kind"]} if "kind" in fields else {}
    return kind | {"partition": partition, "offset": offset, "row": fields["row"]} | fields
