"""Every topic's name, settings and message type."""

from dataclasses import dataclass
from typing import Literal

import msgspec

# Room for a rejected record that was over the pipeline's own limit on size.
_LOG = {"cleanup.policy": "delete", "max.message.bytes": str(8 << 20)}
# The compactor skips a topic's newest log segment, so segments must roll for it to stay small.
_TABLE = _LOG | {"cleanup.policy": "compact", "segment.bytes": str(64 << 20)}

Role = Literal["model", "router", "labels", "joiner"]


@dataclass(frozen=True)
class Topics:
    """The names that one stage of a pipeline uses. A plain pipeline has the model stage alone."""

    input: str  # What this stage reads.
    predictions: str  # `ClassPrediction` and its like, as JSON.
    changes: str  # Change events, as JSON.
    clusters: str  # The current clusters, as JSON, keyed by partition number or group.
    rejected: str  # The original bytes, with `rejection_headers`.
    routed: str  # `Records`, from the routers to the models.
    join: str  # `JoinRecord`, to the joiners, partitioned by id.
    lessons: str  # `Lessons`, from the joiners to the models.
    group: str
    commits: str  # `Commit`, as JSON.
    changelog: str  # Checkpoint segments.
    store: str  # Waiting rows and per-key models.

    @classmethod
    def of(cls, pipeline: str, input_topic: str, role: Role = "model", routed_by: str = "partition") -> "Topics":
        prefix = f"tideturn.{pipeline}"
        group = {"model": prefix, "joiner": f"{prefix}.joiners"}.get(role, f"{prefix}.{role}")
        outputs = {suffix: f"{pipeline}.{suffix}" for suffix in ("predictions", "changes", "clusters", "rejected")}
        own = {suffix: f"{group}.{suffix}" for suffix in ("commits", "changelog", "store")}
        logs = {"routed": f"{prefix}.by-{routed_by}", "join": f"{prefix}.join", "lessons": f"{prefix}.lessons"}
        return cls(input_topic, **outputs, **own, **logs, group=group)

    def outputs(self, with_clusters: bool) -> dict[str, dict[str, str]]:
        """With their settings. They have as many partitions as the pipeline's sources."""
        clusters = {self.clusters: _TABLE} if with_clusters else {}
        return dict.fromkeys((self.predictions, self.changes, self.rejected), _LOG) | clusters

    def state(self, with_store: bool) -> dict[str, dict[str, str]]:
        """They have as many partitions as this stage's input."""
        return dict.fromkeys([self.commits, self.changelog, *[self.store] * with_store], _TABLE)

    def logs(self, *names: str) -> dict[str, dict[str, str]]:
        return dict.fromkeys(names, _LOG)

    def transactional_id(self, partition: int) -> str:
        return f"{self.group}.{partition}"


class Kept(msgspec.Struct, frozen=True):
    """An earlier checkpoint that a rollback can go to."""

    checkpoint: tuple[str, ...]
    time: float
    offset: int
    format_version: int = 1  # In format 1, the groups' models were not kept with it.


class LastChange(msgspec.Struct, frozen=True):
    kind: str
    feature: str  # The one that moved most, or none.
    time: float


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """What `watch` and the metrics show. Being part of the commit record, it counts each record once."""

    rows: int = 0
    scored: int = 0
    sums: dict[str, float] = {}  # As in `Totals`.
    classes: list[tuple[str, int, int, int]] = []  # The commonest: label, rows, predictions, right ones.
    lag: int = 0
    rejected: dict[str, int] = {}  # By code.
    changes: dict[str, int] = {}  # By kind.
    concept: int = 0
    last_change: LastChange | None = None
    checkpointed_at: float | None = None
    state_bytes: int = 0


class Commit(msgspec.Struct, frozen=True, kw_only=True):
    """How far a partition has got. It is written in the same transaction as the outputs."""

    format_version: int
    input: str
    epoch: int = 0  # Fresh starts so far. The store's keys begin with it.
    checkpoint: tuple[str, ...] = ()  # The table keys of the checkpoint's index; none for a new model.
    replay_from: int | None = None  # The input offset that follows the checkpoint; None is the earliest.
    # Outputs exist for all input offsets below this.
    committed_offset: int | None = msgspec.field(default=None, name="watermark")
    # A model with late labels has a second input. It logs how the two were interleaved, so that a replay is exact.
    lessons_from: int | None = None  # The offset in `lessons` that follows the checkpoint; None is the earliest.
    cuts: tuple[tuple[int, int], ...] = ()  # Since then: at each input offset, the lessons up to an offset were taken.
    # What a replay from the checkpoint must reproduce.
    rows: int = 0
    digest: str = ""
    history: tuple[Kept, ...] = ()  # The latest first.
    progress: Progress = Progress()
    topic_ids: dict[str, str] = {}  # Of the input and the state's topics, by name, as they were when this was written.
    gaps_below: int = 0  # Input that compaction has removed below this offset was gone at the start, or was let go.
    # Orders, which the owner carries out at the committed offset.
    freeze: bool | None = None
    roll_back_to: Kept | None = None
    forget_rows_before: int | None = None  # For a joiner: the epoch with which the models have started afresh.


def rejection_headers(**headers: object) -> list[tuple[str, bytes]]:
    return [(name, str(value).encode(errors="replace")) for name, value in headers.items() if value is not None]
