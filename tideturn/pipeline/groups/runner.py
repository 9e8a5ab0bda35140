"""Running each row through its group's own learner, and growing that learner at the row that needs more room.

Groups never affect each other, so rows are taken layout by layout. A row that needs a larger layout holds back its
group's later rows until the next round. So a learner grows at the same row however the stream was batched.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tideturn.learners.base import OTHER, UNLABELLED, Floats, Ints
from tideturn.learners.compiling import entry_kernel
from tideturn.pipeline.features.fields import room_for
from tideturn.pipeline.features.rows import Rows, Use, some_of
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.groups.cache import GroupCache
from tideturn.pipeline.groups.records import Group, Layout, OwnModel, gather, shared_layout, unpack_arrays
from tideturn.pipeline.input.derived import CALENDAR
from tideturn.pipeline.spec import Spec

NO_CLASS = -1  # In a group's `classes`: room for one that it has yet to meet.
_READY, _NEW_CLASS, _NEW_FEATURE, _HELD_BACK = range(4)
# Growing costs as much as a hundred rows, so a group starts with room for this many values if the schema has them.
_VALUES_IN_ADVANCE = 32
_ROWS_PER_MEASURING = 256
_MODEL_OBJECT_BYTES = 20_000


@entry_kernel
def _sort_out(
    features: Floats,
    labels: Ints,
    slots: Ints,
    limits: Floats,
    classes: Ints,
    most_classes: int,
    learning: bool,
    is_blocked: Ints,
    needs: Ints,
) -> None:
    """Find what each row needs, and give the ready ones their group's own code for their label.

    A feature's value must lie under its limit. `most_classes` is 0 where labels are no classes.
    """
    for i in range(len(labels)):
        slot, label = slots[i], labels[i]
        need = _HELD_BACK if is_blocked[slot] else _READY
        for feature in range(len(limits) if need == _READY else 0):
            if features[i, feature] >= limits[feature] and learning:
                need = _NEW_FEATURE
            elif features[i, feature] >= limits[feature]:
                features[i, feature] = OTHER
        if need == _READY and label != UNLABELLED and most_classes:
            own = 0
            while own < classes.shape[1] and classes[slot, own] != label and classes[slot, own] != NO_CLASS:
                own += 1
            labels[i] = own if own < classes.shape[1] and classes[slot, own] == label else UNLABELLED
            need = _NEW_CLASS if labels[i] == UNLABELLED and own < most_classes else _READY
        needs[i] = need
        is_blocked[slot] |= need != _READY


class GroupRunner(ABC):
    """A subclass says what a group's model is, and how it runs."""

    def __init__(self, spec: Spec, schema: Schema, cache: GroupCache) -> None:
        self._spec, self._schema, self._cache = spec, schema, cache
        self._most_classes = spec.max_classes if spec.task == "classification" else 0
        self._limits = functools.lru_cache(maxsize=256)(self._find_limits)
        self._grown = functools.lru_cache(maxsize=256)(self._find_grown)

    def forget_layouts(self) -> None:
        """To be called when the schema has grown."""
        self._limits.cache_clear()
        self._grown.cache_clear()

    def model_of(self, group: Group) -> Any:
        if group.model is None:
            model = self._new_model(group)
            model.reshape(group.layout.shape)
            if group.weights:
                model.restore(unpack_arrays(group.weights))
            group.model = model
            self._measure(group)
        return group.model

    @abstractmethod
    def _new_model(self, group: Group) -> OwnModel:
        """One that has learned nothing, and has no shape yet."""

    def _spare_classes(self, layout: Layout) -> int:
        """How many classes to make room for before a group has met them."""
        return 0

    def _rounds(self, rows: Rows, use: Use, is_late: bool = False) -> Iterator[tuple[Ints, list[Group], Ints, Rows]]:
        """Rows that are ready and have one layout: their places, their groups, a slot for each, and their own view.

        A row with a label that is new to its group comes twice: without the label, to be answered, and then with it.
        If labels are late, it has been answered already.
        """
        assert rows.groups is not None and rows.own_features is not None
        members = self._cache.members(rows.groups, use is not Use.QUERY)
        waiting = np.arange(len(rows.labels))
        while len(waiting):
            left = []
            for places, groups, slots in _by_layout(members.groups, members.slots, waiting):
                layout, features, labels = groups[0].layout, rows.own_features[places], rows.labels[places]
                needs, is_blocked = np.empty(len(places), np.int64), np.zeros(len(groups), np.int64)
                limits, switches = self._limits(layout), (self._most_classes, use is Use.LEARN)
                _sort_out(features, labels, slots, limits, classes_of(groups), *switches, is_blocked, needs)
                if len(ready := np.flatnonzero(needs <= (_READY if is_late else _NEW_CLASS))):
                    own = np.ascontiguousarray(features[ready][:, layout.columns])
                    texts = some_of(rows.texts, places[ready])
                    targets, times = rows.targets[places[ready]], some_of(rows.times, places[ready])
                    yield places[ready], groups, slots[ready], Rows(own, labels[ready], targets, times, texts)
                for row in np.flatnonzero((needs == _NEW_CLASS) | (needs == _NEW_FEATURE)).tolist():
                    if needs[row] == _NEW_CLASS:
                        self._add_class(groups[slots[row]], int(rows.labels[places[row]]))
                    else:
                        self._add_features(groups[slots[row]], features[row])
                left.append(places[needs != _READY])
            waiting = np.sort(np.concatenate(left))

    def _each_group(self, groups: list[Group], slots: Ints) -> Iterator[tuple[Any, slice | Ints]]:
        """Each group's model, with those of the rows that are its own."""
        order = np.argsort(slots, kind="stable")
        edges = [0, *(1 + np.flatnonzero(np.diff(slots[order]))).tolist(), len(slots)]
        rows, slot_of = order.tolist(), slots.tolist()
        for first, stop in pairwise(edges):
            group, low, high = groups[slot_of[rows[first]]], rows[first], rows[stop - 1]
            yield self.model_of(group), slice(low, high + 1) if high - low < stop - first else order[first:stop]
            group.n_unmeasured += stop - first
            if group.n_unmeasured >= _ROWS_PER_MEASURING:
                self._measure(group)

    def _measure(self, group: Group) -> None:
        """A learner keeps spare room and scratch space beside its state, which is taken to be as much again."""
        if group.size:
            state_bytes = sum(array.nbytes for array in group.model.state().values())
            self._cache.measure(group, _MODEL_OBJECT_BYTES + 2 * state_bytes)
        group.n_unmeasured = 0

    def _add_class(self, group: Group, code: int) -> None:
        layout, classes = group.layout, [*filter(NO_CLASS.__ne__, memoryview(group.classes).cast("q")), code]
        if len(classes) > layout.n_classes:
            self._grow(group, shared_layout(Layout(layout.learner, layout.columns, layout.n_values, len(classes))))
        group.classes = np.array(classes + [NO_CLASS] * (group.layout.n_classes - len(classes))).tobytes()

    def _add_features(self, group: Group, features: Floats) -> None:
        layout = self._grown(group.layout)
        if layout == group.layout:  # So it is a code that needs more room.
            codes = np.nan_to_num(features[list(layout.columns)]).tolist()
            n_values = [n and max(n, room_for(int(code))) for n, code in zip(layout.n_values, codes, strict=True)]
            layout = shared_layout(Layout(layout.learner, layout.columns, tuple(n_values), layout.n_classes))
        self._grow(group, layout)

    def _grow(self, group: Group, layout: Layout) -> None:
        if group.model is None and not group.weights:
            group.layout = layout
        else:
            model, group.layout = self.model_of(group), layout
            model.reshape(layout.shape)
            self._measure(group)

    def _find_limits(self, layout: Layout) -> Floats:
        """The `group_by` field is the same in all of a group's rows, so a new learner has no use for it."""
        limits = np.array([np.inf if name == self._spec.group_by else -np.inf for name in self._schema.features])
        limits[list(layout.columns)] = [n_values or np.inf for n_values in layout.n_values]
        return limits

    def _find_grown(self, layout: Layout) -> Layout:
        """With all of the schema's features."""
        features, shape = self._schema.features, self._schema.shape
        calendar = {f"{self._spec.time}:{part}": room_for(n_values) for part, n_values in CALENDAR.items() if n_values}
        columns, n_values = list(layout.columns), list(layout.n_values)
        for column in sorted(set(range(len(features))) - set(columns)):
            if (name := features[column]) != self._spec.group_by:
                columns.append(column)
                n_values.append(
                    shape.n_values[column] and calendar.get(name, min(shape.n_values[column], _VALUES_IN_ADVANCE))
                )
        if len(columns) == len(layout.columns):
            return layout
        n_classes = layout.n_classes or self._spare_classes(layout)
        return shared_layout(Layout(layout.learner, tuple(columns), tuple(n_values), n_classes))


def classes_of(groups: list[Group]) -> Ints:
    """[group, own class]: the schema's codes, for groups that have one layout."""
    n_classes = groups[0].layout.n_classes
    return (
        gather(groups, "classes", np.full(n_classes, NO_CLASS)) if n_classes else np.zeros((len(groups), 0), np.int64)
    )


def _by_layout(groups: list[Group], slots: Ints, places: Ints) -> list[tuple[Ints, list[Group], Ints]]:
    """For each layout among some rows: those rows, their groups, and each row's place among those groups."""
    layouts = [group.layout for group in groups]
    if len(places) == len(slots) and layouts.count(layouts[0]) == len(layouts):
        return [(places, groups, slots)]
    numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
    row_layouts, parts = np.array(list(map(numbers.__getitem__, layouts)))[slots[places]], []
    for number in np.unique(row_layouts):
        own = places[row_layouts == number]
        chosen, own_slots = np.unique(slots[own], return_inverse=True)
        parts.append((own, list(map(groups.__getitem__, chosen.tolist())), own_slots))
    return parts
