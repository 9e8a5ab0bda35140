"""Format 1 of a group: a whole pipeline with a schema of its own, as compressed MessagePack in numbered pieces."""

from itertools import count, takewhile
from typing import Any

import cramjam
import msgspec
import numpy as np

from tideturn.errors import StateError
from tideturn.learners.base import UNLABELLED, Arrays, Floats
from tideturn.learners.registry import create_group_learner
from tideturn.pipeline.features.dictionaries import CODES, COUNTERS, KEYS, SIZE
from tideturn.pipeline.features.encoding import key_of
from tideturn.pipeline.features.fields import stored_shape
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.features.series import COUNT
from tideturn.pipeline.groups.records import (
    CODE_BITS,
    LEAD,
    N_COMPARED,
    NEW_STANDING,
    ROWS_TO_PROVE,
    Group,
    Layout,
    as_line,
    pack_arrays,
)
from tideturn.pipeline.migration.pipelines import migrated
from tideturn.pipeline.migration.series import waiting_rows
from tideturn.pipeline.pending import FIRST_MEMO, LABEL, OWN_ANSWERED, Held, Pending, tickets_for
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.state import State, prefixed, unpack, unprefixed
from tideturn.pipeline.store import Store

FORMAT_1_FIRST_PIECE = b"0/"


def take_format_1_group(store: Store, name: str, spec: Spec, schema: Schema) -> Group | None:
    """The group's record, if the store had it in format 1. Its waiting rows are put in the store."""
    if not store.get(FORMAT_1_FIRST_PIECE + name.encode()):
        return None
    pieces: Any = takewhile(bool, (store.take(b"%d/%b" % (piece, name.encode())) for piece in count()))
    try:
        manifest, segments = msgspec.msgpack.decode(cramjam.zstd.decompress(b"".join(pieces)))
    except cramjam.DecompressionError as error:
        raise StateError(f"the model of the group {name!r} is damaged ({error})") from None
    state = migrated(unpack(manifest, segments.__getitem__))
    words, transforms = state.metadata["schema"], state.arrays["transforms"]
    shape, columns = stored_shape(words), [_column_of(feature, schema) for feature in words["features"]]
    series = transforms["series"].copy()
    series[COUNT] = series[COUNT] or state.metadata["rows"]
    standing = NEW_STANDING.copy()
    standing[LEAD], standing[N_COMPARED] = state.metadata["lead"], state.metadata["n_compared"]
    if spec.horizon:  # A group's own forecasts were always the ones to be served.
        standing[LEAD], standing[N_COMPARED] = 1e-300, ROWS_TO_PROVE
    cell = spec.cell_makers().cell
    codes_by_key = {key_of(cell(label)): code for code, label in reversed(list(enumerate(schema.classes)))}
    classes = np.array([codes_by_key[key_of(cell(label))] for label in words["classes"]], np.int64)
    if (waiting := unprefixed("waiting", state.arrays["task"])) and waiting["n_rows"][0]:
        positions, held = waiting_rows(waiting, int(series[COUNT]))
        held = _as_held_by_group(held, columns, classes, schema)
        Pending(store).put(tickets_for(positions, [name] * len(positions)), held)
    return Group(
        Layout(spec.learner, tuple(columns), *shape),
        series=series.tobytes(),
        scalings=_scalings(transforms, columns),
        codes=_codes(state, columns),
        classes=classes.tobytes(),
        standing=standing.tobytes(),
        weights=_weights(state, spec),
    )


def _column_of(feature: str, schema: Schema) -> int:
    """The shared model took every row first, so its schema has every field. The oldest column is the one of then."""
    retired = f"{feature} (retired, "
    return next(column for column, name in enumerate(schema.features) if name == feature or name.startswith(retired))


def _scalings(transforms: Arrays, columns: list[int]) -> bytes:
    moments = transforms["scalings"].copy()
    moments["feature"] = np.array(columns, np.int64)[moments["feature"]]
    return moments.tobytes() + transforms["scales"].tobytes()


def _codes(state: State, columns: list[int]) -> bytes:
    words, pairs = state.metadata["schema"], list[Any]()
    for dictionary, (feature, _) in zip(state.arrays["schema"]["categories"], words["categories"], strict=True):
        column, size = columns[words["features"].index(feature)], dictionary[COUNTERS, SIZE]
        pairs += zip(column << CODE_BITS | 1 + dictionary[CODES, :size], dictionary[KEYS, :size], strict=True)
    return np.array(pairs, np.int64).tobytes()


def _weights(state: State, spec: Spec) -> bytes:
    task, arrays = state.arrays["task"], state.arrays["learner"]
    if spec.task == "clustering":
        return pack_arrays(prefixed("task", task) | prefixed("learner", arrays))
    learner: Any = create_group_learner(spec.task, spec.learner, spec.settings)
    if not learner.has_fixed_size:
        return pack_arrays(arrays | {"label_age": task["label_age"]})
    learner.reshape(stored_shape(state.metadata["schema"]))
    learner.restore(arrays)
    return as_line(learner.state())


def _as_held_by_group(held: Held, columns: list[int], classes: Any, schema: Schema) -> Held:
    """The shared model's view of these rows was not kept, so it gets only their numbers."""
    n_rows, shape = len(held.notes), schema.shape
    own: Floats = np.full((n_rows, len(schema.features)), np.nan)
    own[:, columns] = held.features
    outputs, memos = held.outputs, np.zeros((n_rows, FIRST_MEMO + 2 * held.memos.shape[1]))
    if not schema.has_numeric_target:
        outputs = np.zeros((n_rows, shape.n_classes))
        outputs[:, classes] = held.outputs
        held.notes[:, LABEL] = np.append(classes, UNLABELLED)[held.notes[:, LABEL].astype(np.int64)]
    memos[:, :OWN_ANSWERED], memos[:, OWN_ANSWERED], memos[:, FIRST_MEMO + 1 :: 2] = np.nan, 1, held.memos
    return Held(np.where(shape.n_values, np.nan, own), own, outputs, memos, held.notes)
