"""WCE (Wang, Fan, Yu and Han, 2003). docs/learners/wce.md lists our departures from the paper."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.arithmetic import normalise
from tideturn.learners.base import UNLABELLED, Floats, Ints, Names, Records, Settings
from tideturn.learners.compiling import entry_kernel
from tideturn.learners.ensembles.chunks import ChunkEnsemble, ChunkSize, Ensemble, MemberCount, Pruned, keep_row
from tideturn.learners.trees.c45 import predict
from tideturn.learners.trees.c45_splits import Table
from tideturn.learners.trees.c45_walking import descend_together, forks, probabilities_under


class WCESettings(Settings, frozen=True):
    chunk_size: ChunkSize = 500
    members: MemberCount = 15
    folds: Annotated[int, Meta(ge=2, le=10, description="Cross-validation folds that weigh a new tree")] = 3
    pruned: Pruned = False
    smoothing: Annotated[float, Meta(ge=0, le=1000, description="Rows that a leaf borrows from its parent")] = 0.0


class WCE(ChunkEnsemble):
    """C4.5 trees, one per chunk of rows, weighted by their error on the latest. Recovers within a chunk or two."""

    settings_type = WCESettings
    most_features = 2**16

    def __init__(self, settings: WCESettings) -> None:
        super().__init__(settings, n_slots=settings.members, smoothing=settings.smoothing)

    def describe(self, names: Names) -> dict[str, Any]:
        return self._describe(names, "squared_error")

    def _run_until_due(self, rows: Floats, labels: Ints, probabilities: Floats, first: int) -> int:
        return _run(self.ensemble, self.pool.nodes, self.pool.shares, rows, labels, probabilities, first)

    def _close_chunk(self, table: Table, n_trees: int) -> None:
        ensemble, errors, slot = self.ensemble, self.ensemble.scores, n_trees
        baseline, candidate_error = random_guess_error(table.labels), self._cross_validated_error(table)
        errors[:n_trees] = ensemble.tallies[:n_trees] / len(table.labels)
        weights = np.fmax(baseline - errors, 0.0)  # An empty slot's error is NaN.
        if n_trees == self.settings.members:
            slot = int(np.lexsort((ensemble.origins, weights))[0])  # Of equals, the oldest.
        if (candidate_weight := max(baseline - candidate_error, 0.0)) >= weights[slot]:
            self._place(slot, self._grow(table))
            errors[slot], weights[slot] = candidate_error, candidate_weight
        ensemble.weights[:] = weights

    def _cross_validated_error(self, table: Table) -> float:
        """Rows are dealt to the folds class by class, so that no rhythm in the labels can starve a fold."""
        n_rows, total = len(table.labels), 0.0
        folds = np.empty(n_rows, np.int64)
        folds[table.labels.astype(np.uint16).argsort(kind="stable")] = np.arange(n_rows) % self.settings.folds
        for fold in range(self.settings.folds):
            held_out = np.flatnonzero(folds == fold)
            chances = predict(self._grow(table, folds != fold), table.rows.take(held_out, axis=0), table.n_classes)
            total += np.square(1.0 - chances[np.arange(len(held_out)), table.labels[held_out]]).sum()
        return float(total / n_rows)


def random_guess_error(labels: Any) -> float:
    """The mean squared error of giving every row the shares of the classes."""
    shares = np.bincount(labels) / len(labels)
    return float((shares * np.square(1.0 - shares)).sum())


@entry_kernel
def _run(
    ensemble: Ensemble, nodes: Records, shares: Floats, rows: Floats, labels: Ints, probabilities: Floats, first: int
) -> int:
    n_trees, weights = ensemble.header[0]["n_trees"], ensemble.weights
    newest, any_weight = 0, False
    for slot in range(n_trees):
        newest = slot if ensemble.origins[slot] > ensemble.origins[newest] else newest
        any_weight |= weights[slot] > 0
    for i in range(first, len(rows)):
        row, label, mean = rows[i], labels[i], probabilities[i]
        descend_together(nodes, n_trees, row, ensemble.reached, ensemble.spare)
        mean.fill(0.0)
        for slot in range(n_trees):
            at = ensemble.reached[slot]
            chances = shares[slot, np.uint64(at)]
            if forks(nodes[slot], at, row):
                chances = ensemble.blend
                probabilities_under(nodes[slot], shares[slot], at, row, chances)
            weight = weights[slot] if any_weight else 1.0 * (slot == newest)
            if weight > 0:
                for c in range(len(mean)):
                    mean[c] += weight * chances[c]
            if label != UNLABELLED:
                miss = 1.0 - chances[np.uint64(label)]
                ensemble.tallies[slot] += miss * miss
        normalise(mean)
        if label != UNLABELLED and keep_row(ensemble, row, label):
            return i
    return len(rows)
