"""Every meaningful combination of task, late labels, groups and lags; a stream for each; and a plain oracle.

A few more cases have *history*: `entities`, and a lag by time. Others have weights, of which some are 0 and the rest
are equal. The cases with text have no oracle, and are held to the same answers by every way in.

The stream comes in phases. With late labels, a phase's labels come after all its rows. The oracle drives bare learners,
one row at a time, and knows nothing of schemas, stores, tickets or batches.
"""

import copy
import itertools
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from tests.history import history_columns
from tests.kit import Driver
from tideturn.learners.base import Shape
from tideturn.learners.registry import create_learner

ROWS_PER_PHASE, N_PHASES, START = 120, 6, 1_700_000_000
# What an operator does after each phase. The labels of the third are wrong.
COMMANDS = {1: "keep", 2: "rollback", 3: "freeze", 4: "unfreeze"}
LEARNERS = {"classification": "vfdt", "regression": "linear", "clustering": "kmeans"}
MARKERS = ["NA", -999]


class Case(NamedTuple):
    task: str
    is_late: bool
    is_grouped: bool
    has_lags: bool
    has_history: bool = False
    has_weights: bool = False
    has_text: bool = False

    def __str__(self):
        return "-".join(
            [self.task, *itertools.compress(["late", "groups", "lags", "history", "weights", "text"], self[1:])]
        )

    @property
    def options(self):
        options = {"task": self.task, "learner": LEARNERS[self.task], "target": "label", "id": "id", "time": "at"}
        options |= {"calendar": False, "ignore": ["shop"], "missing_values": list(map(str, MARKERS))}
        options |= {"group_by": "shop"} if self.is_grouped else {}
        options |= {"lags": [1, 50]} if self.has_lags else {}
        options |= {"weight": "worth"} if self.has_weights else {}
        options |= {"text": ["note"], "learner": "boost"} if self.has_text else {}
        if self.has_history:
            options |= {"entities": ["card"], "windows": ["30s"], "ignore": ["shop", "card"], "lags": [1, "50s"]}
        return options | ({"settings": {"warm_up": 100, "k": 2, "refresh": 40}} if self.task == "clustering" else {})

    def phases(self):
        """For each, its rows and its late labels."""
        rng, phases = np.random.default_rng(0), []
        for phase in range(N_PHASES):
            rows, labels = [], []
            for n in range(phase * ROWS_PER_PHASE, (phase + 1) * ROWS_PER_PHASE):
                shop, (x, z) = int(rng.integers(3)), rng.normal(size=2).round(3).tolist()
                value = round((x if shop else -x) * (-1 if phase == 2 else 1) + 0.1 * rng.normal(), 3)
                if n < 2:  # The pipeline compares its models on a new class only once both have room for it.
                    shop, value = 9, 0.5 - n
                label = value if self.task == "regression" else "up" if value > 0 else "down"
                row = {"id": n, "at": START + 1000 * phase + n % ROWS_PER_PHASE, "shop": f"s{shop}", "x": x, "z": z}
                row |= {"card": n * n % 11} if self.has_history else {}
                row |= {"worth": _weight_of(n)} if self.has_weights else {}
                row |= {"note": f"{'très bien' if value > 0 else 'not good'}, no {n}"} if self.has_text else {}
                if n > 20:
                    row["x"] = MARKERS[n % 2] if rng.random() < 0.05 else x + 4 * (self.task == "clustering") * phase
                    label = -999 if rng.random() < 0.05 else label
                rows.append(row if self.is_late else row | {"label": label})
                labels += [{"id": n, "at": row["at"] + 500, "label": label}] * self.is_late
            phases.append((rows, labels))
        return phases


def _weight_of(row_id):
    return 0 if row_id > 20 and row_id % 5 == 0 else 2.5


_FLAGS = list(itertools.product([False, True], repeat=3))
# A clusterer learns from no label, so neither late ones nor lags of them have a meaning.
CASES = [Case(task, *flags) for task in LEARNERS for flags in _FLAGS if task != "clustering" or not any(flags[::2])]
CASES += [Case("classification", True, True, True, True), Case("regression", False, True, True, True)]
CASES += [Case("regression", True, False, True, True)]
CASES += [Case("classification", True, True, True, has_weights=True)]
CASES += [Case("regression", False, False, True, has_weights=True)]
TEXT_CASES = [Case("classification", True, True, True, has_weights=True, has_text=True)]
TEXT_CASES += [Case("regression", False, False, False, has_text=True)]
_N_EARLY, _N_LATE = 3, 6  # The columns of history that exist before any row, and those that come with x and z.


def _histories(case):
    """By id, in the schema's order."""
    if not case.has_history:
        return defaultdict(list)
    frame = pd.DataFrame([row for rows, _ in case.phases() for row in rows])
    frame["x"] = frame["x"].mask(frame["x"].isin(MARKERS)).astype(float)
    return history_columns(frame, "card", ["x", "z"], windows=["30s"]).sort_index(axis=1).to_numpy().tolist()


def _at_time(series, times, now, seconds):
    """The label of the row nearest to that long ago, if it is within a third of the usual step."""
    step = statistics.median_low(np.diff(times[-16:]).tolist() or [0])
    distance, position = min(((abs(now - seconds - time), n) for n, time in enumerate(times)), default=(np.inf, 0))
    return series[position] if distance < max(min(step, seconds) / 3, 0.001) else None


class _Learner:
    def __init__(self, case, is_shared=False):
        self.is_regression, self.classes = case.task == "regression", []
        self.n_values = (0 if self.is_regression else 4,) * 2 * case.has_lags + (0,) * _N_EARLY * case.has_history
        early, self.n_values = self.n_values, self.n_values + (0,) * (2 + _N_LATE * case.has_history)
        self.learner = create_learner(case.task, LEARNERS[case.task], {})
        if is_shared:  # It has the lags before any row has shown the other fields.
            self.learner.reshape(Shape(early))
        self.learner.reshape(Shape(self.n_values))

    def predict(self, features):
        """A number or None, or else the chance of each class; and the memo."""
        memo = np.zeros((1, self.learner.memo_width))
        if self.is_regression:
            self.learner.run_late(np.array([features]), np.array([np.nan]), said := np.empty((1, 1)), memo)
            return None if np.isnan(said.item()) else said.item(), memo
        said = np.empty((1, len(self.classes)))
        if self.classes:
            self.learner.run_late(np.array([features]), np.array([-1]), said, memo)
        return dict(zip(self.classes, said[0].tolist(), strict=True)), memo

    def learn(self, features, label, memo):
        if not self.is_regression and label not in self.classes:
            self.classes.append(label)
            self.learner.reshape(Shape(self.n_values, len(self.classes)))
        truth = np.array([label if self.is_regression else self.classes.index(label)])
        self.learner.run_late(np.array([features]), truth, np.empty((1, len(self.classes) or 1)), memo)


class _Supervised:
    def __init__(self, case):
        self.case, self.series, self.waiting = case, defaultdict(list), {}
        self.times, self.histories = defaultdict(list), _histories(case)
        self.learned = _Learner(case, True), defaultdict(lambda: _Learner(case)), defaultdict(lambda: [0.0, 0])

    def predict(self, row, frozen):
        (shared, own, standings), group = self.learned, row["shop"] * self.case.is_grouped
        series = self.series[group]
        lags = [series[-lag] if len(series) >= lag else None for lag in (1, 50) if self.case.has_lags]
        if self.case.has_history:
            lags[1] = _at_time(series, self.times[group], row["at"], 50)
        self.times[group].append(row["at"])
        numbers = {None: np.nan, "up": 1.0, "down": 2.0}
        history, own_values = self.histories[row["id"]], [np.nan if row["x"] in MARKERS else row["x"], row["z"]]
        features = [*(numbers.get(lag, lag) for lag in lags), *history[:_N_EARLY], *own_values, *history[_N_EARLY:]]
        said = [model.predict(features) for model in ([shared, own[group]] if group else [shared])]
        self.waiting[row["id"]] = group, len(series), features, said
        series.append(None)
        lead, n_compared = standings[group]
        answer = said[lead > 0 and n_compared >= 20][0]
        if "label" in row:
            self.learn(row, frozen)
        return answer

    def learn(self, record, frozen):
        (shared, own, standings), label = self.learned, record["label"]
        if label in MARKERS:
            return
        group, position, features, said = self.waiting.pop(record["id"])
        self.series[group][position] = label
        if frozen or (self.case.has_weights and not _weight_of(record["id"])):
            return
        for model, (_, memo) in zip([shared, own[group]], said, strict=False):
            model.learn(features, label, memo)
        if group and None not in (answers := [answer for answer, _ in said]):
            if self.case.task == "classification":
                answers = [
                    max((c for c in shared.classes if c in each), key=each.get, default=None) for each in answers
                ]
            losses = [answer != label if type(label) is str else abs(answer - label) for answer in answers]
            standings[group] = [standings[group][0] * 0.98 + losses[0] - losses[1], standings[group][1] + 1]


class _Clustering:
    """A plain pipeline for each group, which is given only clean numbers. Answers are distances to the centre."""

    def __init__(self, case):
        self.case, self.learned = case, {}

    def predict(self, row, frozen):
        options = {"task": "clustering", "learner": "kmeans", "settings": self.case.options["settings"]}
        driver = self.learned.setdefault(row["shop"] * self.case.is_grouped, _Copyable(options)).driver
        driver.pipeline.task.frozen = frozen
        driver.send([{"x": None if row["x"] in MARKERS else row["x"], "z": row["z"]}])
        return driver.predictions[-1]["distance"]


class _Copyable:
    def __init__(self, options):
        self.driver = Driver(**options)

    def __deepcopy__(self, _):
        twin = copy.copy(self)
        twin.driver = copy.copy(self.driver)
        twin.driver.save_and_load()
        return twin


def expected_answers(case, commands):
    oracle, answers, frozen = (_Clustering if case.task == "clustering" else _Supervised)(case), [], False
    for phase, (rows, labels) in enumerate(case.phases()):
        answers += [oracle.predict(row, frozen) for row in rows]
        for label in labels:
            oracle.learn(label, frozen)
        command = commands.get(phase)
        if command == "keep":
            kept = copy.deepcopy(oracle.learned)
        oracle.learned = kept if command == "rollback" else oracle.learned
        frozen = command == "freeze"
    return answers


def assert_as_expected(case, messages, commands):
    key = {"classification": "probabilities", "regression": "prediction", "clustering": "distance"}[case.task]
    expected, rows = expected_answers(case, commands), [row for rows, _ in case.phases() for row in rows]
    assert [message["id"] for message in messages] == list(range(len(expected)))
    for message, answer, row in zip(messages, expected, rows, strict=True):
        said = (
            {label: p for label, p in message[key].items() if p or label in answer}
            if type(answer) is dict
            else message[key]
        )
        assert said == (answer and pytest.approx(answer, rel=1e-6)), (str(case), message, answer)
        assert message.get("group") == (row["shop"] if case.is_grouped else None)
