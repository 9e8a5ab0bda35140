"""For clustering: each group is placed among clusters of its own. The clusters of all rows serve only the report."""

import weakref
from typing import Any, cast

from tideturn.learners.base import Arrays, Names, Shape
from tideturn.pipeline.features.rows import Rows, Use
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.groups.features import own_names
from tideturn.pipeline.groups.records import Group
from tideturn.pipeline.groups.runner import GroupRunner
from tideturn.pipeline.state import prefixed, unprefixed
from tideturn.pipeline.tasks.base import Answers, Context, Event, Task
from tideturn.pipeline.tasks.clustering.answers import ClusterAnswers
from tideturn.pipeline.tasks.clustering.task import Clustering
from tideturn.pipeline.tasks.clustering.view import new_places


class _OwnSchema:
    """As much of a schema as one group's clustering reads."""

    def __init__(self, group: Group, schema: Schema) -> None:
        self._group, self._schema = weakref.proxy(group), schema

    @property
    def features(self) -> list[str]:
        return [self._schema.features[column] for column in self._group.layout.columns]

    @property
    def names(self) -> Names:
        return own_names(self._group, self._schema)


class _OwnClustering:
    """A group's task, whose state and whose learner's state are stored as one."""

    def __init__(self, task: Clustering) -> None:
        self.task = task

    def reshape(self, shape: Shape) -> None:
        self.task.reshape(shape)

    def state(self) -> Arrays:
        return prefixed("task", self.task.state()) | prefixed("learner", self.task.learner.state())

    def restore(self, arrays: Arrays) -> None:
        self.task.restore(unprefixed("task", arrays), unprefixed("learner", arrays), self.task.shape)


class _OwnClusters(GroupRunner):
    def _new_model(self, group: Group) -> _OwnClustering:
        return _OwnClustering(Clustering(Context(self._spec, cast(Schema, _OwnSchema(group, self._schema)))))

    def run(self, rows: Rows, use: Use) -> tuple[ClusterAnswers, list[Event]]:
        assert rows.groups is not None
        answers, events = ClusterAnswers(*new_places(len(rows.labels))), []
        for places, groups, slots, part in self._rounds(rows, use):
            for model, own in self._each_group(groups, slots):
                task, own_rows, own_places = model.task, part.take(own), places[own]
                said, found = task.process(own_rows) if use is Use.LEARN else (task.predict(own_rows), ())
                for column, values in zip(answers.part(slice(None)), said.part(slice(None)), strict=True):
                    column[own_places] = values
                for position, fields in found:
                    fields["group"] = rows.groups[own_places[position]]
                    events.append((int(own_places[position]), fields))
        return answers, sorted(events, key=lambda event: event[0])


class KeyedClustering(Clustering):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.groups
        self._cache = context.groups
        self.own = _OwnClusters(context.spec, context.schema, context.groups)

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        self.own.forget_layouts()

    def predict(self, rows: Rows, into: Any = None) -> ClusterAnswers:
        return self.own.run(rows, Use.QUERY)[0]

    def process(self, rows: Rows, into: Any = None, answered: Any = None) -> tuple[Answers, list[Event]]:
        if not self.frozen:
            super().process(rows)
        answers, events = self.own.run(rows, Use.FROZEN if self.frozen else Use.LEARN)
        self._cache.counts.served_by_own += len(answers)
        return answers if answered is None else answered, events

    def task_of(self, group: Group) -> Task:
        return cast(Task, self.own.model_of(group).task)
