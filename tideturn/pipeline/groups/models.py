"""For classification and regression: every row teaches a shared model and its group's own, and the better answers."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np

from tideturn.learners.base import NO_MEMOS, UNLABELLED, Floats, Ints, Shape, SupervisedLearner
from tideturn.learners.compiling import entry_kernel, inline_kernel
from tideturn.learners.registry import create_group_learner, group_learner_type
from tideturn.pipeline.features.rows import Rows, Use, some_of
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.groups.cache import GroupCache
from tideturn.pipeline.groups.features import own_names
from tideturn.pipeline.groups.records import (
    LEAD,
    N_COMPARED,
    N_SCORED,
    NEW_STANDING,
    ROWS_TO_PROVE,
    SERVED_LOSS,
    Group,
    Layout,
    as_line,
    from_line,
    gather,
    scatter,
)
from tideturn.pipeline.groups.runner import NO_CLASS, GroupRunner, classes_of
from tideturn.pipeline.models import Model, SingleModel
from tideturn.pipeline.pending import FIRST_MEMO, OWN_ANSWERED, OWN_SAID, SHARED_SAID
from tideturn.pipeline.spec import Spec

_FADE = 0.98
_CLASSES_IN_ADVANCE = 4


@entry_kernel
def _spread(own: Floats, slots: Ints, classes: Ints, places: Ints, is_answered: Ints, outputs: Floats) -> None:
    """Put the groups' chances under the schema's classes. Spare room's share goes to the classes that were met."""
    for i in range(len(own)):
        codes, total = classes[slots[i]], 0.0
        for c in range(len(codes)):
            total += own[i, c] if codes[c] != NO_CLASS else 0.0
        for c in range(len(codes) if total > 0 and not is_answered[places[i]] else 0):
            if codes[c] != NO_CLASS:
                outputs[places[i], codes[c]] = own[i, c] / total


@inline_kernel
def _said(output: Floats, is_regression: bool) -> float:
    """A number, or the likeliest class; NaN if there is no answer."""
    best, top = np.nan, 0.0
    for c in range(len(output)):
        best, top = c if output[c] > top else best, max(output[c], top)
    return float(output[0] if is_regression else best)


@entry_kernel
def _choose(
    standings: Floats, slots: Ints, truths: Floats, is_regression: bool, own: Floats, outputs: Floats, memos: Floats
) -> int:
    """`outputs` has the shared model's answers, and gets the chosen ones. Returns how many of those are own."""
    n_own = 0
    for i in range(len(slots)):
        standing, truth = standings[slots[i]], truths[i]
        if len(memos) and truth == truth:
            shared_said, own_said, is_own = memos[i, SHARED_SAID], memos[i, OWN_SAID], memos[i, OWN_ANSWERED] > 0
        else:
            shared_said, own_said = _said(outputs[i], is_regression), _said(own[i], is_regression)
            is_own = own_said == own_said and standing[LEAD] > 0 and standing[N_COMPARED] >= ROWS_TO_PROVE
            n_own += is_own
            for c in range(outputs.shape[1] if is_own else 0):
                outputs[i, c] = own[i, c]
            if len(memos):
                memos[i, SHARED_SAID], memos[i, OWN_SAID], memos[i, OWN_ANSWERED] = shared_said, own_said, is_own
        if truth == truth:
            shared_loss = abs(shared_said - truth) if is_regression else np.float64(shared_said != truth)
            own_loss = abs(own_said - truth) if is_regression else np.float64(own_said != truth)
            lead, loss = shared_loss - own_loss, own_loss if is_own else shared_loss
            if lead == lead:
                standing[LEAD], standing[N_COMPARED] = standing[LEAD] * _FADE + lead, standing[N_COMPARED] + 1
            if loss == loss:
                standing[N_SCORED], standing[SERVED_LOSS] = standing[N_SCORED] + 1, standing[SERVED_LOSS] + loss
    return n_own


class KeyedModels(GroupRunner, Model):
    """Learners of fixed size run as lines of one table, in one call. Any other is an object for each group."""

    def __init__(self, spec: Spec, schema: Schema, cache: GroupCache, shared: SingleModel) -> None:
        super().__init__(spec, schema, cache)
        self._shared, self._is_regression = shared, schema.has_numeric_target
        self._template = functools.lru_cache(maxsize=64)(self._find_template)

    @property
    def memo_width(self) -> int:
        """No group's learner notes more than the shared one, which is of its kind or larger."""
        return FIRST_MEMO + 2 * self._shared.memo_width

    def reshape(self, shape: Shape) -> None:
        self.forget_layouts()
        self._shared.reshape(shape._replace(n_classes=min(shape.n_classes, self._spec.max_classes)))

    def run(self, rows: Rows, outputs: Floats, memos: Floats | None, use: Use) -> None:
        assert rows.groups is not None
        own = np.full(outputs.shape, np.nan if self._is_regression else 0.0)
        is_answered = np.zeros(len(outputs), np.int64)
        shared_memos = None if memos is None else memos[:, FIRST_MEMO::2].copy()
        self._shared.run(rows, outputs, shared_memos, use)
        own_memos = None if memos is None else memos[:, FIRST_MEMO + 1 :: 2]
        for places, groups, slots, part in self._rounds(rows, use, memos is not None):
            said = self._run_own(groups, slots, part, places, own_memos, use)
            if self._is_regression:
                own[places] = said
            else:
                _spread(said, slots, classes_of(groups), places, is_answered, own)
                is_answered[places] = 1
        if memos is not None:
            memos[:, FIRST_MEMO::2] = shared_memos
        members = self._cache.members(rows.groups, use is not Use.QUERY)
        standings = gather(members.groups, "standing", NEW_STANDING)
        truths = rows.targets if self._is_regression else np.where(rows.labels == UNLABELLED, np.nan, rows.labels)
        notes = NO_MEMOS if memos is None else memos
        n_own = _choose(standings, members.slots, truths, self._is_regression, own, outputs, notes)
        if use is not Use.QUERY:
            self._cache.counts.served_by_own += n_own
            scatter(members.groups, "standing", standings)

    def learner_of(self, group: Group) -> SupervisedLearner:
        if not self._has_fixed_size(group.layout):
            return cast(SingleModel, self.model_of(group)).learner
        learner = self._new_learner(group.layout)
        if group.weights:
            learner.restore(from_line(group.weights, learner.state()))
        return learner

    def _run_own(
        self, groups: list[Group], slots: Ints, rows: Rows, places: Ints, all_memos: Floats | None, use: Use
    ) -> Floats:
        layout = groups[0].layout
        said = np.full((len(slots), 1), np.nan) if self._is_regression else np.zeros((len(slots), layout.n_classes))
        if not said.size:
            return said
        if self._has_fixed_size(layout):
            learner, new_line = self._template(layout)
            states, truths = gather(groups, "weights", new_line), rows.targets if self._is_regression else rows.labels
            with _memos_of(all_memos, places, learner.memo_width) as memos:
                learner.run_each(states, slots, rows.features, truths, said, NO_MEMOS if memos is None else memos)
            if use is Use.LEARN:
                scatter(groups, "weights", states)
            return said
        for model, own in self._each_group(groups, slots):
            part = Rows(rows.features[own], rows.labels[own], rows.targets[own], None, some_of(rows.texts, own))
            outputs = said[own]
            if all_memos is None:
                model.run(part, outputs, None, use)
            else:
                with _memos_of(all_memos, places[own], model.memo_width) as memos:
                    model.run(part, outputs, memos, use)
            said[own] = outputs
        return said

    def _has_fixed_size(self, layout: Layout) -> bool:
        return _has_fixed_size(self._spec.task, layout.learner)

    def _grow(self, group: Group, layout: Layout) -> None:
        if not self._has_fixed_size(layout):
            return super()._grow(group, layout)
        if group.weights:
            learner = self.learner_of(group)
            learner.reshape(layout.shape)
            group.weights = as_line(learner.state())
        group.layout = layout
        return self._cache.measure(group, 0 if group.weights else self._template(layout)[1].nbytes)

    def _spare_classes(self, layout: Layout) -> int:
        has_room = not self._is_regression and self._has_fixed_size(layout)
        return min(max(len(self._schema.classes), 2), _CLASSES_IN_ADVANCE, self._spec.max_classes) if has_room else 0

    def _new_model(self, group: Group) -> SingleModel:
        learner = self._new_learner(Layout(group.layout.learner))
        learner.names = functools.partial(own_names, weakref.proxy(group), self._schema)
        return SingleModel(learner, self._is_regression)

    def _new_learner(self, layout: Layout) -> SupervisedLearner:
        spec = self._spec
        learner: SupervisedLearner = create_group_learner(
            spec.task, layout.learner, spec.settings if layout.learner == spec.learner else {}
        )
        learner.reshape(layout.shape)
        return learner

    def _find_template(self, layout: Layout) -> tuple[SupervisedLearner, Floats]:
        """A learner of fixed size that has learned nothing, and its state as a line."""
        learner = self._new_learner(layout)
        return learner, np.frombuffer(as_line(learner.state()))


@functools.cache
def _has_fixed_size(task: str, learner: str) -> bool:
    return bool(group_learner_type(task, learner).has_fixed_size)


@contextmanager
def _memos_of(all_memos: Floats | None, places: Ints, width: int) -> Iterator[Floats | None]:
    """Some rows' memos, as an array of their own that a learner can fill."""
    if all_memos is None:
        yield None
    else:
        memos, shared_width = np.zeros((len(places), width)), min(width, all_memos.shape[1])
        memos[:, :shared_width] = all_memos[places, :shared_width]
        yield memos
        all_memos[places, :shared_width] = memos[:, :shared_width]
