"""Running tideturn, River and MOA in the same way: data in memory, the best CPU time of repeated runs."""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tideturn

PEERS = Path(__file__).parents[1] / ".venv-peers"
BUDGET_SECONDS = 1.0


class Result(NamedTuple):
    accuracy: float
    rows_per_second: float


def best_of(create, run, budget=BUDGET_SECONDS):
    """The last result of `run(create())`, and the least CPU time that `run` took."""
    times = []
    while sum(times) < budget:
        model = create()
        started = time.process_time()
        result = run(model)
        times.append(time.process_time() - started)
    return result, min(times)


def batch(learner, frame, labels, **settings):
    rows = np.ascontiguousarray(frame)
    tideturn.Classifier(learner, **settings).test_then_train(rows[:3000], labels[:3000])  # Loads the kernels.
    predictions, seconds = best_of(
        lambda: tideturn.Classifier(learner, **settings), lambda model: model.test_then_train(rows, labels)
    )
    return Result((predictions == labels).mean(), len(labels) / seconds)


def row_by_row(create, frame, labels, most_rows=None):
    """For any model with River's verbs. A slow one may be given only the first rows."""
    frame, labels = frame[:most_rows], labels[:most_rows]
    pairs = list(zip(frame.to_dict("records"), labels.tolist(), strict=True))

    def run(model):
        right = 0
        for row, label in pairs:
            right += model.predict_one(row) == label
            model.learn_one(row, label)
        return right

    right, seconds = best_of(create, run)
    return Result(right / len(pairs), len(pairs) / seconds)


def moa_jar():
    jars = list(PEERS.rglob("moa.jar"))
    if not jars:
        raise SystemExit("MOA is missing: run `make peers`")
    return jars[0]


def write_arff(path, frame, labels):
    """With no labels, there is no class attribute."""
    with path.open("w") as file:
        file.write("@relation stream\n")
        for position, (_, column) in enumerate(frame.items()):
            kind = "numeric" if column.dtype.kind in "fiu" else f"{{{','.join(column.dropna().unique())}}}"
            file.write(f"@attribute a{position} {kind}\n")
        if labels is not None:
            classes, codes = np.unique(labels, return_inverse=True)
            file.write(f"@attribute class {{{','.join(map(str, range(len(classes))))}}}\n")
            frame = frame.assign(label=codes)
        file.write("@data\n")
        frame.to_csv(file, header=False, index=False, na_rep="?")


def moa(learner, frame, labels=None, seconds=3 * BUDGET_SECONDS):
    with tempfile.TemporaryDirectory() as folder:
        arff = Path(folder, "stream.arff")
        write_arff(arff, frame, labels)
        harness = Path(__file__).with_name("Moa.java")
        command = ["java", "-cp", moa_jar(), harness, arff, f"moa.{learner}", str(seconds)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    accuracy, seconds = map(float, output.split()[-2:])
    return Result(accuracy, len(frame) / seconds)


def print_row(*cells, heading=False):
    print(f"| {' | '.join(cells)} |", flush=True)
    if heading:
        print("|---" * len(cells) + "|")
