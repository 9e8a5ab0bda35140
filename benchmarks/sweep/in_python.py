"""The Python classes, a row or a batch at a time. Each function gives our rows per CPU second, and the peer's."""

import functools
import time

import numpy as np

import tideturn
from benchmarks import river_peers, timing
from benchmarks.sweep.rivals import RIVALS

SECONDS = 0.6  # For each side of a cell. One that has not finished by then is judged on the rows that it did.
_CLASSES = {"classification": tideturn.Classifier, "regression": tideturn.Regressor, "clustering": tideturn.Clusterer}
_MOST_CELLS = 1_000_000  # As dicts, or for MOA.


@functools.lru_cache(maxsize=1)
def _pairs(shape, task):
    return shape.pairs(task, _MOST_CELLS // shape.n_features)


def _best_rate(run):
    """`run` gives the rows done and their time. It is repeated while there is time."""
    runs = [run()]
    while sum(seconds for _, seconds in runs) < SECONDS:
        runs.append(run())
    return max(n_rows / seconds for n_rows, seconds in runs)


@functools.cache
def _river_rate(name, shape, task):
    pairs = _pairs(shape, task)
    return _best_rate(lambda: river_peers.run_for(river_peers.create(name, shape.categorical), pairs, SECONDS))


@functools.cache
def _moa_rate(name, shape, task):
    if task == "clustering" and (shape.categorical or shape.missing):
        return 0.0  # MOA's clusterers take plain numbers only.
    most_rows = 2000 if task == "clustering" or shape.n_features * shape.n_classes > 100 else 50_000
    frame, labels = shape.part(task, most_rows)
    return timing.moa(name, frame, labels if task == "classification" else None, seconds=2).rows_per_second


@functools.cache
def _warm_up(task, learner):
    rows = np.random.default_rng(0).normal(size=(4000, 3))
    labels = (rows[:, 0] > 0) ^ (np.arange(4000) > 3000)
    pairs = [(dict(enumerate(row)), int(label)) for row, label in zip(rows.tolist(), labels, strict=True)]
    river_peers.run_for(_CLASSES[task](learner), pairs, np.inf)


def row(task, learner, shape):
    _warm_up(task, learner)
    # A clusterer's start is not to be the whole of its time.
    seconds = SECONDS * (3 if task == "clustering" else 1)
    ours = _best_rate(lambda: river_peers.run_for(_CLASSES[task](learner), _pairs(shape, task), seconds))
    return ours, _river_rate(RIVALS[task, learner].river, shape, task)


def batch(task, learner, shape):
    _warm_up(task, learner)
    frame, targets = shape.part(task)
    rows, step = frame if shape.categorical else np.ascontiguousarray(frame), 200_000 // shape.n_features

    def run():
        model, started, done = _CLASSES[task](learner), time.process_time(), 0
        while done < len(rows) and time.process_time() - started < 2 * SECONDS:
            done += len(model.test_then_train(rows[done : done + step], targets[done : done + step]))
        return done, time.process_time() - started

    river, moa = RIVALS[task, learner]
    return _best_rate(run), max(_river_rate(river, shape, task), _moa_rate(moa, shape, task) if moa else 0)
