"""Whole processes on a file, by the wall clock. A peer is stopped after a while, and its rate carried forward."""

import csv
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from benchmarks import river_peers, timing
from benchmarks.sweep.rivals import RIVALS

_PEER_SECONDS = 3
_MOA_ROWS = 1_000_000  # More than it reads in that time.
_folder = tempfile.TemporaryDirectory()


def timed(*command):
    started = time.monotonic()
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
    return output, time.monotonic() - started


@functools.cache
def _csv(shape, is_regression):
    path = Path(_folder.name, f"{hash(shape)}-{is_regression}.csv")
    frame, targets = shape.part("regression" if is_regression else "classification")
    with path.open("wb") as file:
        file.write(f"{','.join(frame.columns)},label\n".encode())
        table = pa.Table.from_pandas(frame.assign(label=targets), preserve_index=False)
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none"))
    return path


@functools.cache
def _arff(shape):
    path = Path(_folder.name, f"{hash(shape)}.arff")
    timing.write_arff(path, *shape.part("classification", _MOA_ROWS))
    return path


def _carried_forward(shape, wall_seconds, n_done, running_seconds):
    return wall_seconds + (shape.n_rows - n_done) * running_seconds / n_done


@functools.cache
def _river_seconds(name, shape, path):
    output, seconds = timed(sys.executable, river_peers.__file__, name, path, _PEER_SECONDS)
    return _carried_forward(shape, seconds, *map(float, output.split()))


@functools.cache
def _moa_seconds(name, shape):
    every = 50_000 // shape.n_features  # Stopped by its time limit, it gives only the samples that it has taken.
    task = f"EvaluatePrequential -l moa.{name} -s (ArffFileStream -f {_arff(shape)}) -t {_PEER_SECONDS} -f {every}"
    output, seconds = timed("java", "-cp", timing.moa_jar(), "moa.DoTask", task)
    n_done, running_seconds = list(csv.reader(output.strip().splitlines()))[-1][:2]
    return _carried_forward(shape, seconds, float(n_done), float(running_seconds))


def command(task, learner, shape):
    path, (river, moa) = _csv(shape, task == "regression"), RIVALS[task, learner]
    options = "--target", "label", "--task", task, "--learner", learner
    _, seconds = timed(sys.executable, "-m", "tideturn", "evaluate", path, *options)
    peers = [_river_seconds(river, shape, path), *([_moa_seconds(moa, shape)] if moa and task != "clustering" else [])]
    return shape.n_rows / seconds, shape.n_rows / min(peers)
