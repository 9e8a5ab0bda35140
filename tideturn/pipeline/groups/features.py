"""Each group's own view of its rows: its lags, its scalings, and codes for the categories that it has met."""

import numpy as np

from tideturn.learners.base import OTHER, Floats, Ints, Names, Records
from tideturn.learners.compiling import entry_kernel
from tideturn.pipeline.features.rows import Rows, Use
from tideturn.pipeline.features.scalings import SCALING, new_scalings, scale_rows
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.features.series import resized_series
from tideturn.pipeline.features.transforms import Transforms, extended_scalings
from tideturn.pipeline.groups.cache import GroupCache, Members
from tideturn.pipeline.groups.records import CODE_BITS, Group, gather, scatter
from tideturn.pipeline.spec import Spec

_PLACE, _KEY = range(2)
_PAIR_BYTES = 16


@entry_kernel
def _recode(
    pairs: Ints, slots: Ints, features: Ints, keys: Ints, turns: Ints, capacity: int, learning: bool, rows: Floats
) -> None:
    """Replace the schema's codes in `rows` with the groups' own. `pairs` is [group, pair, 2], and ends in zeros.

    Where a group has no code left, a value that is common enough for the schema to have one takes over a code in turn.
    """
    for i in range(len(rows)):
        known = pairs[slots[i]]
        for feature in features:
            if rows[i, feature] != rows[i, feature]:
                continue
            code, n_codes, end, turn, due = OTHER, 0, 0, 1 + turns[i] % capacity, 0
            while end < len(known) and known[end, _PLACE] and code == OTHER:
                if known[end, _PLACE] >> CODE_BITS == feature:
                    n_codes, each = n_codes + 1, known[end, _PLACE] & (1 << CODE_BITS) - 1
                    code, due = each if known[end, _KEY] == keys[i, feature] else OTHER, end if each == turn else due
                end += 1
            if code == OTHER and learning and (n_codes < capacity or rows[i, feature] != OTHER):
                code, place = (n_codes + 1, end) if n_codes < capacity else (turn, due)
                known[place, _PLACE], known[place, _KEY] = feature << CODE_BITS | code, keys[i, feature]
            rows[i, feature] = code


class GroupTransforms(Transforms):
    """The shared model sees each row with its group's lags, and with the scalings and codes of all rows.

    Entities' histories are of all rows too, since an entity may occur in several groups.
    """

    def __init__(self, spec: Spec, schema: Schema, cache: GroupCache) -> None:
        super().__init__(spec, schema)
        self._cache, self.active = cache, True

    def apply(self, rows: Rows, use: Use) -> Rows:
        assert rows.groups is not None
        members = self._cache.members(rows.groups, use is not Use.QUERY)
        series = self.series_of(members.groups)
        self._add_histories(rows, use)
        sizes = [len(group.dated_series) for group in members.groups] if self._is_dated else []
        rows = self._with_lags(rows, series, members.groups, members.slots, use)
        if use is not Use.QUERY:
            scatter(members.groups, "series", series)
            for group, size in zip(members.groups, sizes, strict=False):
                self._cache.note_growth(group, len(group.dated_series) - size)
        own = rows.features.copy()
        if self.rules:
            self._scale(rows.features, use)
            self._scale_own(members, own, use)
        if self._schema.categories:
            self._recode(members, rows, own, use)
        return rows._replace(own_features=own)

    def fill_in(self, truths: Rows, positions: Ints) -> None:
        assert truths.groups is not None
        members = self._cache.members(truths.groups, True)
        series = self.series_of(members.groups)
        self._fill_in(truths, positions, series, members.groups, members.slots)
        scatter(members.groups, "series", series)

    def series_of(self, groups: list[Group]) -> Floats:
        def refit(line: bytes) -> bytes:
            return resized_series(np.frombuffer(line), self._series).tobytes()

        return gather(groups, "series", self._series, refit)

    def _scale_own(self, members: Members, own: Floats, use: Use) -> None:
        """A line holds a group's moments, and then its robust scales."""
        moments, scales = new_scalings(self.rules)

        def refit(line: bytes) -> bytes:
            return b"".join(part.tobytes() for part in extended_scalings(*split_scalings(line), self.rules))

        table = gather(members.groups, "scalings", np.frombuffer(moments.tobytes() + scales.tobytes()), refit)
        left, right = (part.copy() for part in np.split(table, [moments.nbytes // 8], axis=1))
        scale_rows(left.view(SCALING), right.reshape(-1, *scales.shape), members.slots, own, use is Use.LEARN)
        if use is Use.LEARN:
            scatter(members.groups, "scalings", np.concatenate([left, right], axis=1))

    def _recode(self, members: Members, rows: Rows, own: Floats, use: Use) -> None:
        assert rows.positions is not None
        schema, capacity, groups = self._schema, self._spec.max_categories, members.groups
        features = np.array([f for f, name in enumerate(schema.features) if name in schema.categories], np.int64)
        keys = schema.category_keys(len(own))
        for lag in {*self._lags[:, 0].tolist(), *self._durations.features.tolist()}.intersection(features.tolist()):
            keys[:, lag] = np.nan_to_num(own[:, lag])  # The lag of a label is known by its class's code.
        lengths = np.array([len(group.codes) for group in groups]) // _PAIR_BYTES
        width = _PAIR_BYTES * int((lengths + len(features) * np.bincount(members.slots).clip(0, capacity)).max())
        before = np.frombuffer(b"".join([group.codes.ljust(width, b"\0") for group in groups]), np.int64)
        pairs = before.reshape(len(groups), -1, 2).copy()
        _recode(pairs, members.slots, features, keys, rows.positions, capacity, use is Use.LEARN, own)
        changed = np.flatnonzero((pairs.ravel() != before).reshape(len(groups), -1).any(axis=1))
        sizes = np.count_nonzero(pairs[changed, :, _PLACE], axis=1)
        for slot, n_pairs in zip(changed.tolist(), sizes.tolist(), strict=True):
            groups[slot].codes = pairs[slot, :n_pairs].tobytes()


def split_scalings(line: bytes) -> tuple[Records, Floats]:
    moments, scales = new_scalings([(0, "log")])
    n_rules = len(line) // (moments.nbytes + scales.nbytes)
    scales = np.frombuffer(line, offset=n_rules * moments.nbytes).reshape(len(scales), n_rules)
    return np.frombuffer(line, SCALING, n_rules), scales


def keys_by_feature(group: Group) -> dict[int, list[int]]:
    """For each categorical feature, the keys of the group's values in the order of their codes."""
    keys: dict[int, list[int]] = {}
    for place, key in sorted(np.frombuffer(group.codes, np.int64).reshape(-1, 2).tolist()):
        keys.setdefault(place >> CODE_BITS, []).append(key)
    return keys


def own_names(group: Group, schema: Schema) -> Names:
    """Only the schema keeps words, so a value that is too rare overall to have a code there has none."""
    layout, keys = group.layout, keys_by_feature(group)
    categories = [
        ["(other)", *(schema.name_of_category(column, key) or f"(rare {key:x})" for key in keys.get(column, ()))]
        if n_values
        else []
        for column, n_values in zip(layout.columns, layout.n_values, strict=True)
    ]
    classes = [schema.classes[code] for code in np.frombuffer(group.classes, np.int64).tolist() if code >= 0]
    return Names([schema.features[column] for column in layout.columns], categories, classes)
