"""Accuracy where the concept holds still but the inputs wander and come back: `auto` beside MOA's best learners.

The boundaries are sharp and fine, so what was learned about a place is needed again on the next visit, and a learner
that takes the movement for a change of concept throws it away. The nearest of all earlier rows shows what a memory
without a limit would reach.
"""

import argparse
import functools

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import tideturn
from benchmarks.timing import moa, print_row

PEERS = {
    "MOA forest": "classifiers.meta.AdaptiveRandomForest -s 10",
    "MOA random patches": "classifiers.meta.StreamingRandomPatches -s 10",
    "MOA SAM-kNN": "classifiers.lazy.SAMkNN -w 5000",
}
ONE_RUN_SECONDS = 1e-9  # The harness repeats a run until it has spent this long.
SIDE = 8  # Of the chessboard, in squares.
N_CLASSES = 4  # Of the cells and the rings.


def chessboard(rng, n_rows):
    """Squares of 8 classes are revealed one by one. After every fourth, all that have been revealed are revisited."""
    order, rows_per_square = rng.permutation(SIDE * SIDE), -(-n_rows // (2 * SIDE * SIDE))
    visits = []
    for n_revealed, square in enumerate(order, 1):
        visits.append(np.full(rows_per_square, square))
        if n_revealed % 4 == 0:
            visits.append(rng.choice(order[:n_revealed], 4 * rows_per_square))
    corners = np.column_stack(np.divmod(np.concatenate(visits)[:n_rows], SIDE))
    return (corners + rng.random(corners.shape)) / SIDE, corners.sum(axis=1) % SIDE


def random_walk(rng, n_rows, n_dimensions, step, scatter):
    """Points around a centre that walks in the unit cube, and is reflected by its walls."""
    centres = 0.5 + rng.normal(0, step, (n_rows, n_dimensions)).cumsum(axis=0)
    return np.abs((centres + rng.normal(0, scatter, centres.shape) + 1) % 2 - 1)


def cells(rng, n_rows, n_dimensions, n_cells, step, scatter):
    """Each Voronoi cell has a class at random."""
    sites, classes = rng.random((n_cells, n_dimensions)), rng.integers(N_CLASSES, size=n_cells)
    rows = random_walk(rng, n_rows, n_dimensions, step, scatter)
    return rows, classes[cdist(rows, sites).argmin(axis=1)]


def rings(rng, n_rows, n_dimensions, width, step, scatter):
    """The classes take turns in rings around the middle of the cube."""
    rows = random_walk(rng, n_rows, n_dimensions, step, scatter)
    return rows, (np.linalg.norm(rows - 0.5, axis=1) // width).astype(int) % N_CLASSES


STREAMS = {
    "chessboard": chessboard,
    "cells-2d": functools.partial(cells, n_dimensions=2, n_cells=400, step=0.01, scatter=0.05),
    "cells-5d": functools.partial(cells, n_dimensions=5, n_cells=200, step=0.02, scatter=0.1),
    "rings-2d": functools.partial(rings, n_dimensions=2, width=0.03, step=0.01, scatter=0.05),
    "rings-5d": functools.partial(rings, n_dimensions=5, width=0.1, step=0.02, scatter=0.1),
}


def nearest_earlier_accuracy(rows, labels, rows_per_block=500):
    n_right = 0
    for first in range(1, len(rows), rows_per_block):
        block = np.arange(first, min(first + rows_per_block, len(rows)))
        distances = cdist(rows[block], rows[: block[-1]], "sqeuclidean")
        distances[np.arange(block[-1]) >= block[:, None]] = np.inf
        n_right += (labels[distances.argmin(axis=1)] == labels[block]).sum()
    return n_right / len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=list(STREAMS))
    parser.add_argument("--learners", nargs="*", default=["auto"])
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    peers, results = {} if arguments.no_peers else PEERS, []
    ours = [f"`{learner}`" for learner in arguments.learners]
    print_row("Stream", *ours, *peers, "Last label", "Nearest of all earlier rows", heading=True)
    for name in arguments.streams:
        rows, labels = STREAMS[name](np.random.default_rng(arguments.seed), arguments.rows)
        found = [
            (tideturn.Classifier(each).test_then_train(rows, labels) == labels).mean() for each in arguments.learners
        ]
        found += [moa(peer, pd.DataFrame(rows), labels, ONE_RUN_SECONDS).accuracy for peer in peers.values()]
        results.append(
            [*found, (labels[1:] == labels[:-1]).sum() / len(labels), nearest_earlier_accuracy(rows, labels)]
        )
        print_row(name, *(f"{accuracy:.2%}" for accuracy in results[-1]))
    print_row("Mean", *(f"{accuracy:.2%}" for accuracy in np.mean(results, axis=0)))


if __name__ == "__main__":
    main()
