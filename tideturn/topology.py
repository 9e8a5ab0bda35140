"""A pipeline's stages, and the internal logs between them, as data.

input ─► [router ─► by-group, by-entity, or the like] ────► model ─► predictions, changes, clusters, rejected
                                                            │   ▲
                          labels ─► labels ─────────► join ◄┘   └─ lessons
                                                        └─► joiner ──┘
"""

from dataclasses import dataclass
from typing import NamedTuple

from tideturn.topics import Role, Topics


@dataclass(frozen=True)
class Stage:
    role: Role
    topics: Topics
    has_store: bool = False
    has_internal_input: bool = False  # If so, each of its input's records holds many rows.


class Log(NamedTuple):
    name: str
    n_partitions: int
    may_grow: bool  # If not, its number of partitions decides where a group or an id belongs.


@dataclass(frozen=True)
class Topology:
    name: str
    input: str
    labels: str | None = None
    routed_by: str | None = None  # "group", "entity", "global" or "partition"; None if models read the input itself.
    joins: bool = False
    has_groups: bool = False

    @property
    def sources(self) -> list[str]:
        return [self.input, *filter(None, [self.labels])]

    @property
    def stages(self) -> dict[Role, Stage]:
        stages = []
        if self.routed_by:
            stages.append(Stage("router", self._topics("router", self.input)))
        if self.labels:
            stages.append(Stage("labels", self._topics("labels", self.labels)))
        names = self._topics("model", self.input)
        if self.joins:
            stages.append(Stage("joiner", self._topics("joiner", names.join), True, True))
        has_store, source = self.joins or self.has_groups, names.routed if self.routed_by else self.input
        stages.append(Stage("model", self._topics("model", source), has_store, bool(self.routed_by)))
        return {stage.role: stage for stage in stages}

    def logs(self, sizes: dict[str, int]) -> list[Log]:
        """Given the number of partitions of each topic that exists."""
        names, logs = self._topics("model", self.input), []
        n_models = 1 if self.routed_by == "global" else sizes[self.input]
        if self.routed_by:
            logs.append(Log(names.routed, n_models, self.routed_by == "partition"))
            n_models = n_models if logs[0].may_grow else sizes.get(names.routed, n_models)
        if self.joins:
            logs += [
                Log(names.join, max(map(sizes.__getitem__, self.sources)), False),
                Log(names.lessons, n_models, True),
            ]
        return logs

    def way_of_rows(self) -> list[Stage]:
        """The stages that a record of the input passes through before the joiner hears of it."""
        return [stage for role, stage in self.stages.items() if role in ("router", "model")]

    def _topics(self, role: Role, source: str) -> Topics:
        return Topics.of(self.name, source, role, self.routed_by or "partition")
