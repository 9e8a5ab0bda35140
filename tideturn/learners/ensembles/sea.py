"""SEA (Street and Kim, 2001). docs/learners/sea.md lists our departures from the paper."""

from typing import Any

import numpy as np

from tideturn.learners.arithmetic import argmax, normalise
from tideturn.learners.base import UNLABELLED, Floats, Ints, Names, Records, Settings
from tideturn.learners.compiling import entry_kernel, inline_kernel
from tideturn.learners.ensembles.chunks import ChunkEnsemble, ChunkSize, Ensemble, MemberCount, Pruned, keep_row
from tideturn.learners.trees.c45_splits import Table
from tideturn.learners.trees.c45_walking import descend_together, forks, probabilities_under


class SEASettings(Settings, frozen=True):
    chunk_size: ChunkSize = 250
    members: MemberCount = 9
    pruned: Pruned = False


class SEA(ChunkEnsemble):
    """A majority vote of C4.5 trees, one per chunk of rows. For noisy data whose concept changes slowly."""

    settings_type = SEASettings
    most_features = 2**16

    def __init__(self, settings: SEASettings) -> None:
        # The extra slot is for the newest tree, which is held back until it has been scored.
        super().__init__(settings, n_slots=settings.members + 1, smoothing=0.0)

    def describe(self, names: Names) -> dict[str, Any]:
        return self._describe(names, "score")

    def _run_until_due(self, rows: Floats, labels: Ints, probabilities: Floats, first: int) -> int:
        return _run(self.ensemble, self.pool.nodes, self.pool.shares, rows, labels, probabilities, first)

    def _close_chunk(self, table: Table, n_trees: int) -> None:
        ensemble, slot = self.ensemble, n_trees
        if n_trees > self.settings.members:
            # Of equals the oldest goes: a unanimous vote scores 0 for all, even when it is always wrong.
            slot = int(np.lexsort((ensemble.origins, ensemble.tallies))[0])
        self._place(slot, self._grow(table))
        ensemble.weights[:n_trees], ensemble.scores[:n_trees] = 1.0, ensemble.tallies[:n_trees]
        ensemble.weights[slot], ensemble.scores[slot] = n_trees == 0, np.nan


@inline_kernel
def score_votes(vote_shares: Floats, label: int, scores: Floats) -> None:
    """Per class, what a tree earns on this row by voting for it. Close votes count the most."""
    winner, runner_up = argmax(vote_shares), 0.0
    for c in range(len(vote_shares)):
        scores[c] = abs(vote_shares[label] - vote_shares[c]) - 1.0
        runner_up = max(runner_up, 0.0 if c == winner else vote_shares[c])
    scores[label] = 1.0 - (vote_shares[winner] - (runner_up if winner == label else vote_shares[label]))


@entry_kernel
def _run(
    ensemble: Ensemble, nodes: Records, shares: Floats, rows: Floats, labels: Ints, probabilities: Floats, first: int
) -> int:
    n_trees, votes, blend = ensemble.header[0]["n_trees"], ensemble.spare, ensemble.blend
    for i in range(first, len(rows)):
        row, vote_shares = rows[i], probabilities[i]
        descend_together(nodes, n_trees, row, ensemble.reached, ensemble.spare)
        vote_shares.fill(0.0)
        for slot in range(n_trees):
            at = ensemble.reached[slot]
            vote = np.uint64(nodes[slot, np.uint64(at)]["label"])
            if forks(nodes[slot], at, row):
                probabilities_under(nodes[slot], shares[slot], at, row, blend)
                vote = np.uint64(argmax(blend))
            votes[slot] = vote
            vote_shares[vote] += ensemble.weights[slot]
        normalise(vote_shares)
        if labels[i] != UNLABELLED:
            score_votes(vote_shares, labels[i], blend)
            for slot in range(n_trees):
                ensemble.tallies[slot] += blend[np.uint64(votes[slot])]
            if keep_row(ensemble, row, labels[i]):
                return i
    return len(rows)
