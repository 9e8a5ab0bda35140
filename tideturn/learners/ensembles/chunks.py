"""What SEA and WCE share: a chunk of labelled rows that fills up, and a C4.5 tree from each chunk."""

from abc import abstractmethod
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Ints, Names, Records, Shape, resized
from tideturn.learners.compiling import inline_kernel
from tideturn.learners.fallback import ForgetfulClassifier
from tideturn.learners.trees.c45 import Tree, TreePool, describe_c45, grow_tree, presort
from tideturn.learners.trees.c45_splits import Table

ChunkSize = Annotated[int, Meta(ge=10, le=50_000, description="Labelled rows per tree")]
MemberCount = Annotated[int, Meta(ge=1, le=200, description="Most trees that vote")]
Pruned = Annotated[bool, Meta(description="Whether each tree is pruned")]

_HEADER = np.dtype([("n_rows", "i8"), ("next_fit", "i8"), ("n_chunks", "i8"), ("n_trees", "i8")])
_SAVED_WHOLE = ("header", "weights", "tallies", "scores", "origins")


class Ensemble(NamedTuple):
    """The chunk, and what is known of the tree in each slot of the pool."""

    header: Records
    rows: Floats
    labels: Ints
    weights: Floats  # In the vote.
    tallies: Floats  # How each tree is doing on this chunk, added up as its rows are predicted.
    scores: Floats  # How it did on the last one; NaN until it has been judged.
    origins: Ints  # The chunk that it was grown from, counting from 1.
    reached: Ints  # Scratch per slot, as is the next.
    spare: Ints
    blend: Floats  # Scratch per class.


@inline_kernel
def keep_row(ensemble: Ensemble, row: Floats, label: int) -> bool:
    """Add a row to the chunk, and say whether a tree is due."""
    header = ensemble.header[0]
    kept = ensemble.rows[header["n_rows"]]
    for f in range(len(row)):
        kept[f] = row[f]
    ensemble.labels[header["n_rows"]] = label
    header["n_rows"] += 1
    return bool(header["n_rows"] == header["next_fit"])


class ChunkEnsemble(ForgetfulClassifier):
    """Until the first chunk is full, one provisional tree predicts; it is regrown whenever the rows double."""

    def __init__(self, settings: Any, n_slots: int, smoothing: float) -> None:
        super().__init__(settings, memory=settings.chunk_size)
        self.smoothing = smoothing
        self.pool = TreePool(n_slots)
        weights, tallies, scores = np.zeros((3, n_slots))
        origins, reached, spare = np.zeros((3, n_slots), np.int64)
        header, rows, labels = np.zeros(1, _HEADER), np.zeros((0, 0)), np.zeros(settings.chunk_size, np.int64)
        header["next_fit"], scores[:] = 1, np.nan
        self.ensemble = Ensemble(header, rows, labels, weights, tallies, scores, origins, reached, spare, np.zeros(0))

    @abstractmethod
    def _run_until_due(self, rows: Floats, labels: Ints, probabilities: Floats, first: int) -> int:
        """Predict, tally and keep rows from `first` on. Returns the row that makes a tree due, or the row count."""

    @abstractmethod
    def _close_chunk(self, table: Table, n_trees: int) -> None:
        """Judge the `n_trees` from earlier chunks by their tallies, `_place` a new one, and set the weights."""

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        rows = self.ensemble.rows
        if rows.shape != (self.settings.chunk_size, len(shape.n_values)):
            rows = resized(rows, self.settings.chunk_size, len(shape.n_values))
            rows[:, len(self.shape.n_values) :] = np.nan
        self.shape, self.ensemble = shape, self.ensemble._replace(rows=rows, blend=np.zeros(shape.n_classes))
        self.pool.reserve(n_classes=shape.n_classes)

    def _run_fresh(self, rows: Floats, labels: Ints, probabilities: Floats, memos: Floats) -> None:
        first = 0
        while (due := self._run_until_due(rows, labels, probabilities, first)) < len(rows):
            self._fit()
            first = due + 1

    def state(self) -> Arrays:
        ensemble, n_rows = self.ensemble, self._count("n_rows")
        chunk = {"rows": ensemble.rows[:n_rows], "labels": ensemble.labels[:n_rows]}
        return {name: getattr(ensemble, name) for name in _SAVED_WHOLE} | chunk | self.pool.state() | super().state()

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        for name in (*_SAVED_WHOLE, "rows", "labels"):
            getattr(self.ensemble, name)[: len(arrays[name])] = arrays[name]
        self.pool.restore(arrays)

    def _count(self, field: str) -> int:
        return int(self.ensemble.header[field][0])

    def _fit(self) -> None:
        ensemble, chunk_size = self.ensemble, self.settings.chunk_size
        n_rows, _, n_chunks, n_trees = ensemble.header.item(0)
        table = presort(ensemble.rows[:n_rows], ensemble.labels[:n_rows], self.shape)
        if n_rows < chunk_size:
            self._place(0, self._grow(table))
            ensemble.weights[0] = 1.0
            ensemble.header["next_fit"] = min(2 * n_rows, chunk_size)
        else:
            self._close_chunk(table, n_trees if n_chunks else 0)
            ensemble.header[0] = (0, chunk_size, n_chunks + 1, self._count("n_trees"))
        ensemble.tallies.fill(0.0)

    def _grow(self, table: Table, chosen: Any = None) -> Tree:
        return grow_tree(table, chosen, pruned=self.settings.pruned, smoothing=self.smoothing)

    def _place(self, slot: int, tree: Tree) -> None:
        self.pool[slot] = tree
        self.ensemble.origins[slot] = self._count("n_chunks") + 1
        self.ensemble.header["n_trees"] = max(self._count("n_trees"), slot + 1)

    def _describe(self, names: Names, score_name: str) -> dict[str, Any]:
        ensemble, description = self.ensemble, dict[str, Any](chunks=self._count("n_chunks"))
        slots = np.argsort(ensemble.origins[: self._count("n_trees")])
        description["members"] = [
            {
                "chunk": int(ensemble.origins[slot]),
                "weight": round(float(ensemble.weights[slot]), 4),
                score_name: None if np.isnan(ensemble.scores[slot]) else round(float(ensemble.scores[slot]), 4),
                "nodes": int(self.pool.sizes[slot]),
            }
            for slot in slots
        ]
        if len(slots):
            description["newest_tree"] = describe_c45(self.pool[slots[-1]], names)
        return description
