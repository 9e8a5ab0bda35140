"""A model for each value of a field. Idle ones live in the store."""

import functools
import io
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from tideturn.pipeline.core import Outcome, Pipeline
from tideturn.pipeline.features.encoding import key_of
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.cells import is_missing
from tideturn.pipeline.messages import prediction_messages
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.state import State, from_bytes, state_bytes, to_bytes
from tideturn.pipeline.store import Store

_MEMORY_BYTES = 200e6
_PIPELINE_BYTES = 550_000  # Its scratch arrays and objects, on top of its state.
_FADE = 0.98
_ROWS_TO_PROVE = 20
_PIECE_BYTES = 512 * 1024  # Of a stored model, so that each fits in a message.


@dataclass(slots=True)
class Member:
    pipeline: Pipeline
    lead: float = 0.0  # The shared model's recent loss on this group, less this one's.
    n_compared: int = 0
    size: int = _PIPELINE_BYTES
    n_pieces: int = 0
    changed: bool = False

    @property
    def serves(self) -> bool:
        """Clusters and forecasts have nothing to be compared with, so a group's own always serve."""
        spec = self.pipeline.spec
        return (self.lead > 0 and self.n_compared >= _ROWS_TO_PROVE) or spec.task == "clustering" or bool(spec.horizon)


def shared_spec(spec: Spec) -> Spec:
    """The shared model sees all groups mixed, where lags mean nothing."""
    return msgspec.structs.replace(spec, lags=0, horizon=0)


def partition_of_group(group: str, n_partitions: int) -> int:
    return xxhash.xxh3_64_intdigest(group.encode()) % n_partitions


def piece_key(group: str, piece: int) -> bytes:
    return b"%d/%b" % (piece, group.encode())


def load_member(read: Any, group: str) -> Member | None:
    """`read` gives the value of a key, or None."""
    pieces: list[bytes] = []
    while piece := read(piece_key(group, len(pieces))):
        pieces.append(piece)
    if not pieces:
        return None
    state = from_bytes(b"".join(pieces))
    return Member(
        Pipeline.restore(state, {}),
        state.metadata["lead"],
        state.metadata["n_compared"],
        _PIPELINE_BYTES + state_bytes(state),
        len(pieces),
    )


class Fleet:
    """Every row teaches both the shared model and its group's own, and the better of the two answers."""

    def __init__(self, spec: Spec, store: Store, counts: dict[str, Any] | None) -> None:
        self._spec, self._store = spec, store
        self._members: OrderedDict[str, Member] = OrderedDict()
        self._bytes, self._cell = 0, spec.cell_makers().cell
        self.counts = counts or {"groups": 0, "scored": 0, "loss": 0.0, "served_by_own": 0, "changes": 0}

    def serve(
        self, batch: Batch, shared: Outcome, groups: Sequence[str], partition: int, offsets: Sequence[int], frozen: bool
    ) -> list[Any]:
        """A message for each row that the shared model accepted. The outcome gets the groups' events for its own."""
        accepted = shared.answered_rows
        messages = dict(
            zip(
                accepted,
                map(msgspec.structs.asdict, prediction_messages(batch, shared, partition, offsets)),
                strict=True,
            )
        )
        rows_by_group: dict[str, list[int]] = {}
        for row in accepted:
            rows_by_group.setdefault(groups[row], []).append(row)
            messages[row]["group"] = groups[row]
        batch.labels[[row for row, _ in shared.rejected]] = math.nan  # A label that was refused teaches no model.
        shared.changes, shared.clusters, losses = [], [], {}
        for group, rows in rows_by_group.items():
            member, part = self._member(group), batch.take(rows)
            member.pipeline.frozen = frozen
            outcome = member.pipeline.process(part)
            shared.changes += [(rows[i], fields | {"group": group}) for i, fields in outcome.changes]
            shared.clusters += [(rows[i], fields | {"group": group}) for i, fields in outcome.clusters]
            own_rows = [rows[i] for i in outcome.answered_rows]
            for row, own in zip(
                own_rows, prediction_messages(part, outcome, partition, [offsets[r] for r in rows]), strict=True
            ):
                own_loss, shared_loss = (
                    self._loss(p, batch.labels[row]) for p in (own.prediction, messages[row]["prediction"])
                )
                if member.serves:
                    messages[row] |= msgspec.structs.asdict(own)
                    self.counts["served_by_own"] += 1
                    losses[row] = own_loss
                else:
                    losses[row] = shared_loss
                if own_loss is not None and shared_loss is not None:
                    member.lead, member.n_compared = member.lead * _FADE + shared_loss - own_loss, member.n_compared + 1
        for row in sorted(losses):
            if (loss := losses[row]) is not None:
                self.counts["scored"], self.counts["loss"] = self.counts["scored"] + 1, self.counts["loss"] + loss
        shared.changes.sort(key=lambda event: event[0])
        shared.clusters.sort(key=lambda event: event[0])
        self.counts["changes"] += len(shared.changes)
        return list(messages.values())

    def save(self) -> None:
        """Put every model that has changed in the store."""
        for group, member in self._members.items():
            self._put_away(group, member)

    def _loss(self, prediction: Any, label: float) -> float | None:
        if self._spec.task == "clustering" or self._spec.horizon or is_missing(label):
            return None
        if self._spec.task == "regression":
            return None if prediction != prediction or label != label else abs(prediction - float(label))
        return float(key_of(self._cell(prediction)) != key_of(label))

    def _member(self, group: str) -> Member:
        if group not in self._members:
            while self._bytes > _MEMORY_BYTES:
                name, idle = self._members.popitem(last=False)
                self._put_away(name, idle)
                self._bytes -= idle.size
            member = load_member(self._store.get, group)
            self.counts["groups"] += member is None
            self._members[group] = member = member or Member(Pipeline(self._spec))
            self._bytes += member.size
        self._members.move_to_end(group)
        self._members[group].changed = True
        return self._members[group]

    def _put_away(self, group: str, member: Member) -> None:
        if not member.changed:
            return
        metadata, arrays = member.pipeline.state()
        state = State(metadata | {"lead": member.lead, "n_compared": member.n_compared}, arrays)
        pieces = list(iter(functools.partial(io.BytesIO(to_bytes(state)).read, _PIECE_BYTES), b""))
        for position, piece in enumerate(pieces):
            self._store.put(piece_key(group, position), piece)
        for position in range(len(pieces), member.n_pieces):
            self._store.delete(piece_key(group, position))
        size = _PIPELINE_BYTES + state_bytes(state)
        self._bytes += size - member.size
        member.size, member.n_pieces, member.changed = size, len(pieces), False
