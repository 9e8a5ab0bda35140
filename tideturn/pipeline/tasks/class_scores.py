"""Prequential scores of a classifier, beside those of two baselines that need no features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tideturn.learners.arithmetic import log_of_positive
from tideturn.learners.base import UNLABELLED, Arrays, Floats, Ints, Records, resized
from tideturn.learners.compiling import entry_kernel, inline_kernel
from tideturn.pipeline.tasks.base import Totals
from tideturn.pipeline.tasks.number_scores import RECENT_ROWS

NO_PREDICTION = -1

_LEAST_PROBABILITY = 1e-15
# The precision-recall curve is kept for the first few classes, in bins of the odds: 8 for each doubling.
_RANKED_CLASSES, _OCTAVES, _BIN_BITS = 8, 48, 3
_N_BINS = _OCTAVES << _BIN_BITS

_TALLY = np.dtype(
    [
        ("labelled", "i8"),  # Those that were scored.
        ("majority", "i8"),
        ("majority_hits", "i8"),
        ("last_label_hits", "i8"),
        ("log_loss", "f8"),
        # A ring of (label, prediction, majority was right, last label was right).
        ("recent", "i2", (RECENT_ROWS, 4)),
        ("recent_losses", "f4", (RECENT_ROWS,)),
        ("recent_slot", "i8"),
        ("latest_slot", "i8"),
    ]
)


@inline_kernel
def _odds_bin(chance: float) -> int:
    leading_bits = int(np.float64(chance / (1.0 - chance + 1e-300)).view(np.int64)) >> (52 - _BIN_BITS)
    return int(min(max(leading_bits - ((1023 - _OCTAVES // 2) << _BIN_BITS), 0), _N_BINS - 1))


@entry_kernel
def _score_rows(
    tallies: Records,
    confusion: Ints,
    unscored: Ints,
    ranks: Ints,
    latest: Ints,
    labels: Ints,
    predictions: Ints,
    probabilities: Floats,
    baselines: Floats,
    late: bool,
) -> None:
    """`latest` is a ring of labels, whose oldest is the last that the model could have known.

    `baselines` is empty, or has for each row the majority and 1 more than the last label, as they were at the time.
    If labels are `late`, the rows that were answered before the first one came are scored for no one.
    """
    tally, n_known = tallies[0], probabilities.shape[1]
    majority, slot, latest_slot = tally["majority"], tally["recent_slot"], tally["latest_slot"]
    for i in range(len(labels)):
        label, prediction = labels[i], predictions[i]
        if label == UNLABELLED:
            continue
        majority_hit, last_label_hit = majority == label, latest[latest_slot] == label
        if len(baselines):
            majority_hit = baselines[i, 0] == label if baselines[i, 0] == baselines[i, 0] else majority_hit
            last_label_hit = baselines[i, 1] == label + 1 if baselines[i, 1] == baselines[i, 1] else last_label_hit
        is_scored = prediction != NO_PREDICTION or not late
        latest[latest_slot] = label
        latest_slot = latest_slot + 1 if latest_slot + 1 < len(latest) else 0
        confusion[label, 0] += is_scored
        unscored[label] += not is_scored
        n_seen = confusion[label, 0] + unscored[label]
        majority = (
            label if majority == NO_PREDICTION or n_seen > confusion[majority, 0] + unscored[majority] else majority
        )
        if not is_scored:
            continue
        loss = -log_of_positive(max(probabilities[i, label], _LEAST_PROBABILITY)) if label < n_known else 0.0
        recent = tally["recent"][slot]
        recent[0], recent[1], recent[2], recent[3] = label, prediction, majority_hit, last_label_hit
        tally["recent_losses"][slot] = loss
        slot = slot + 1 if slot + 1 < RECENT_ROWS else 0
        tally["labelled"] += 1
        tally["majority_hits"] += majority_hit
        tally["last_label_hits"] += last_label_hit
        tally["log_loss"] += loss if prediction != NO_PREDICTION else 0.0
        confusion[label, 1 + prediction] += prediction != NO_PREDICTION
        for c in range(min(len(ranks), n_known)):
            ranks[c, _odds_bin(probabilities[i, c]), np.int64(label == c)] += 1
    tally["majority"], tally["recent_slot"], tally["latest_slot"] = majority, slot, latest_slot


class ClassScores:
    def __init__(self, label_delay: int, is_late: bool) -> None:
        self._is_late = is_late
        self._tallies = np.zeros(1, _TALLY)
        self._tallies["majority"] = NO_PREDICTION
        self._latest = np.full(label_delay + 1, NO_PREDICTION)
        self.confusion = self._room = np.zeros((0, 1), np.int64)  # [label, its total and then each prediction]
        self._ranks = np.zeros((0, _N_BINS, 2), np.int64)  # [class, bin, whether the row was of it]
        self._unscored = np.zeros(0, np.int64)  # Labelled rows, by class.
        self._inherited = np.zeros((0, 3), np.int64)  # The part of `by_class` that is of earlier classes with its code.

    @property
    def scored(self) -> int:
        return int(self._tallies["labelled"][0])

    @property
    def majority(self) -> int:
        return int(self._tallies["majority"][0])

    @property
    def labelled(self) -> int:
        return self.scored + int(self._unscored.sum())

    def reshape(self, n_classes: int) -> None:
        if n_classes > len(self._room):  # Groups can have thousands of classes between them, which come one by one.
            n_rows = n_classes + n_classes // 4
            self._room = resized(self._room, n_rows, n_rows + 1)
        self.confusion = self._room[:n_classes, : n_classes + 1]
        self._unscored, self._inherited = resized(self._unscored, n_classes), resized(self._inherited, n_classes)
        if len(self._ranks) < min(n_classes, _RANKED_CLASSES):
            self._ranks = resized(self._ranks, min(n_classes, _RANKED_CLASSES))

    def start_class_anew(self, code: int) -> None:
        self._inherited[code], self._ranks[code : code + 1] = self.by_class()[code], 0

    def add(self, labels: Ints, predictions: Ints, probabilities: Floats, baselines: Floats) -> None:
        _score_rows(
            self._tallies,
            self._room,
            self._unscored,
            self._ranks,
            self._latest,
            labels,
            predictions,
            probabilities,
            baselines,
            self._is_late,
        )

    def totals(self) -> Totals:
        tally = self._tallies[0]
        baselines = {name: float(tally[f"{name}_hits"]) for name in ("majority", "last_label")}
        return Totals(self.scored, {"model": float(self.confusion.trace(offset=1))} | baselines)

    def by_class(self) -> Ints:
        """[class, its rows, its predictions or the right ones among those]"""
        return _by_class(self.confusion)

    def by_odds(self, octaves: Sequence[int]) -> Ints:
        """[class, band, whether the row was of it]. The bands begin at odds of 0, then of 2**octave."""
        starts = [0, *((octave + _OCTAVES // 2) << _BIN_BITS for octave in octaves)]
        return np.add.reduceat(self._ranks, starts, axis=1)

    def report(self, classes: list[Any]) -> dict[str, Any]:
        tally = self._tallies[0]
        labels, predictions, majority_hits, last_label_hits = tally["recent"][: self.scored].T
        recent, predicted = np.zeros_like(self.confusion), predictions != NO_PREDICTION
        np.add.at(recent, (labels, 0), 1)
        np.add.at(recent, (labels[predicted], 1 + predictions[predicted]), 1)
        recent_loss = tally["recent_losses"][: self.scored][predicted].sum(dtype=np.float64)
        sums = tally["majority_hits"], tally["last_label_hits"], tally["log_loss"]
        report = _scores(self.by_class(), self._inherited, *sums, classes)
        report |= {"labelled": self.labelled, "scored": self.scored}
        for c, scores in enumerate(report["classes"]):
            scores["pr_auc"] = _average_precision(self._ranks[c]) if c < len(self._ranks) else None
        rarest: dict[str, Any] = min(report["classes"][:_RANKED_CLASSES], key=lambda scores: scores["rows"], default={})
        report["pr_auc"] = rarest.get("pr_auc")
        sums = majority_hits.sum(), last_label_hits.sum(), recent_loss
        return report | {"recent": _scores(_by_class(recent), 0, *sums, classes)}

    def state(self) -> Arrays:
        counts = {"confusion": self.confusion, "unscored": self._unscored, "inherited": self._inherited}
        return counts | {"tallies": self._tallies, "ranks": self._ranks, "latest": self._latest}

    def restore(self, arrays: Arrays) -> None:
        self._tallies = arrays["tallies"]
        self.confusion = self._room = np.ascontiguousarray(arrays["confusion"])
        self._ranks, self._latest = arrays["ranks"], arrays["latest"]
        self._unscored, self._inherited = arrays["unscored"], arrays["inherited"]


def _by_class(confusion: Ints) -> Ints:
    predicted = confusion[:, 1:]
    return np.column_stack([confusion[:, 0], predicted.sum(axis=0), predicted.diagonal()])


def _ratio(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None


def _average_precision(ranks: Ints) -> float | None:
    negatives, positives = ranks[::-1].T
    precisions = positives.cumsum() / np.maximum((positives + negatives).cumsum(), 1)
    return _ratio(precisions @ positives, positives.sum())


def _scores(
    by_class: Ints, inherited: Ints | int, majority_hits: int, last_label_hits: int, loss: float, classes: list[Any]
) -> dict[str, Any]:
    actual, predicted, hits = (by_class - inherited).T
    n_rows, n_predicted, n_hits = by_class.sum(axis=0).tolist()
    chance_hits = float(actual @ (predicted / max(n_rows, 1)))
    return {
        "labelled": n_rows,
        "accuracy": _ratio(n_hits, n_rows),
        "balanced_accuracy": _ratio((hits / np.maximum(actual, 1)).sum(), np.count_nonzero(actual)),
        "kappa": _ratio(n_hits - chance_hits, n_rows - chance_hits),
        "log_loss": _ratio(loss, n_predicted),
        "majority_accuracy": _ratio(majority_hits, n_rows),
        "last_label_accuracy": _ratio(last_label_hits, n_rows),
        "classes": [
            {
                "label": label,
                "rows": int(actual[c]),
                "precision": _ratio(hits[c], predicted[c]),
                "recall": _ratio(hits[c], actual[c]),
            }
            for c, label in enumerate(classes)
        ],
    }
