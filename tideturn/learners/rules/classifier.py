"""After Wang, Wang, Wu, Wang and Shi (2005). docs/learners/rules.md lists our departures from the paper."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Change, Floats, Ints, Names, Settings, Shape
from tideturn.learners.binning import (
    Bins,
    bin_name,
    bin_rows,
    bins_state,
    code_bounds,
    new_bins,
    refit,
    resized_bins,
    restore_bins,
)
from tideturn.learners.detector import new_detectors
from tideturn.learners.fallback import ForgetfulClassifier
from tideturn.learners.rules.links import ROOT
from tideturn.learners.rules.locating import moved_cells
from tideturn.learners.rules.rec_tree import CLASS_COLUMN, clear_trie, new_window
from tideturn.learners.rules.rs_tree import MAX_TESTS, new_rules, reshaped_rules
from tideturn.learners.rules.search import LIMITS, is_valid, new_search
from tideturn.learners.rules.stream import CHANGE, HEADER, MINE, REFIT, Model, mine, recount, run_rows, set_thresholds

_FIRST_MINING, _MINING_GROWTH = 32, 4  # While the first window fills.
_VOTE_MEMORY = 128  # In labels: a run takes over the votes, and a noticed change cuts the window.
_MINING_EFFORT = 2  # For each record, in times the `search_effort`.


class RuleSettings(Settings, frozen=True):
    window: Annotated[int, Meta(ge=2, le=10**6, description="Latest rows over which rules are counted")] = 5000
    min_support: Annotated[float, Meta(gt=0, le=1, description="Least share of the window that a rule holds")] = 0.002
    min_confidence: Annotated[float, Meta(gt=0, le=1, description="Least share of its matches it gets right")] = 0.8
    per_class_support: Annotated[bool, Meta(description="Measure support within each class, for rare ones")] = False
    voting: Annotated[
        Literal["weighted", "best"], Meta(description="Add up the matching rules' learned votes, or follow the best")
    ] = "weighted"
    learning_rate: Annotated[float, Meta(gt=0, le=100, description="How fast weighted votes move")] = 0.2
    bins: Annotated[int, Meta(ge=2, le=256, description="Bins for each numeric feature")] = 12
    max_tests: Annotated[int, Meta(ge=2, le=MAX_TESTS, description="Tests in one rule")] = MAX_TESTS
    max_rules: Annotated[int, Meta(ge=1, le=10**6, description="Stored patterns of two or more tests")] = 1000
    search_effort: Annotated[int, Meta(ge=0, le=10**9, description="Records scanned for new rules, per row")] = 300
    skip_redundant: Annotated[bool, Meta(description="Store only rules that beat their shorter forms")] = True
    forget_on_change: Annotated[bool, Meta(description="Cut the window where a noticed change began")] = True


class RuleClassifier(ForgetfulClassifier):
    """Readable rules over a window, repaired where they fail. Says at which values the concept moved."""

    settings_type = RuleSettings
    most_features, most_values = 2**15 - 1, 2**15
    notices_changes = True

    def __init__(self, settings: RuleSettings) -> None:
        super().__init__(settings, _VOTE_MEMORY)
        self.header, self.detectors = np.zeros(1, HEADER), new_detectors(1)
        for name in ("min_support", "learning_rate", "search_effort"):
            self.header[name] = getattr(settings, name)
        self.header["per_class"], self.header["weighted"] = settings.per_class_support, settings.voting == "weighted"
        self.header["mine_at"] = min(_FIRST_MINING, settings.window)
        self.bins, self.rules = new_bins(settings.bins), new_rules(settings.max_rules)
        self.window = new_window(settings.window, 0)
        self._changes: list[tuple[Change, list[tuple[int, int, int, int]], Bins]] = []
        self._assemble()
        self._recount(0)

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        old, known = self.window, len(self.shape.n_values)
        self.shape, self.bins = shape, resized_bins(self.bins, shape)
        self.rules = reshaped_rules(self.rules, np.array(code_bounds(self.bins, shape), np.int64), shape.n_classes)
        if len(shape.n_values) == known:
            self._assemble()
            set_thresholds(self.model)
            return
        self.window, used = new_window(self.settings.window, len(shape.n_values)), self._slots_used()
        self.window.rows[:used, :known], self.window.rows[:used, known:] = old.rows[:used], np.nan
        self.window.codes[:used, CLASS_COLUMN], self.window.flags[:] = old.codes[:used, CLASS_COLUMN], old.flags
        self._assemble()
        self._recount(self._size())

    def _run_fresh(self, rows: Floats, labels: Ints, probabilities: Floats, memos: Floats) -> None:
        self._changes.clear()
        done = 0
        while done < len(rows):
            done, due = run_rows(self.model, rows, labels, probabilities, done)
            if due & CHANGE:
                self._note_change(done - 1)
            if due & REFIT and len(refit(self.bins)):
                self._recount(self._size())
            if due & MINE:
                self._mine()

    def changes(self, names: Callable[[], Names]) -> list[Change]:
        def place(bins: Bins, feature: int, code: int, rows: int, flagged: int) -> dict[str, Any]:
            words = names()
            categorical = self.shape.n_values[feature]
            value = words.categories[feature][code] if categorical else bin_name(bins, words, feature, code)
            return {"field": words.features[feature], "value": value, "rows": rows, "missed": flagged}

        return [
            change._replace(details={"where": [place(bins, *cell) for cell in cells]})
            for change, cells, bins in self._changes
        ]

    def valid_rules(self) -> list[tuple[tuple[tuple[int, int], ...], int, float, float]]:
        """Each as (its (feature, code) tests, class, support, confidence), the most confident first."""
        nodes, counts = self.rules.nodes, self.rules.counts
        found = []
        for index, label in np.argwhere((counts > 0) & (nodes["length"] > 0)[:, None]).tolist():
            node, hits = nodes[index], int(counts[index, label])
            if is_valid(self.model.search, counts[index], int(node["total"]), label):
                tests = tuple(zip(node["features"].tolist(), node["codes"].tolist(), strict=True))[: node["length"]]
                base = int(counts[ROOT, label]) if self.settings.per_class_support else self._size()
                found.append((tests, label, hits / base, hits / int(node["total"])))
        return sorted(found, key=lambda rule: (-rule[3], -rule[2], len(rule[0]), rule[0]))

    def describe(self, names: Names) -> dict[str, Any]:
        rules = [
            {
                "if": " and ".join(bin_name(self.bins, names, *test) for test in tests),
                "then": names.classes[label],
                "support": round(support, 4),
                "confidence": round(confidence, 3),
            }
            for tests, label, support, confidence in self.valid_rules()
        ]
        return {"window": self._size(), "flagged": int(self.window.flags[self._slots()].sum()), "rules": rules}

    def state(self) -> Arrays:
        used = self._slots_used()
        return {
            "header": self.header,
            "detectors": self.detectors,
            "rows": self.window.rows[:used],
            "labels": self.window.codes[:used, CLASS_COLUMN].copy(),
            "flags": self.window.flags[:used],
            "nodes": self.rules.nodes,
            "weights": self.rules.weights,
            "cells": self.rules.cells,
            **bins_state(self.bins),
            **super().state(),
        }

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        self.header[:], self.detectors[:], used = arrays["header"], arrays["detectors"], len(arrays["rows"])
        restore_bins(self.bins, arrays)
        self.window.rows[:used], self.window.flags[:used] = arrays["rows"], arrays["flags"]
        self.window.codes[:used, CLASS_COLUMN] = arrays["labels"]
        for name in ("nodes", "weights", "cells"):
            getattr(self.rules, name)[:] = arrays[name]
        self._recount(self._size())

    def _size(self) -> int:
        return int(self.rules.nodes[ROOT]["total"])

    def _slots_used(self) -> int:
        return int(min(self.header[0]["seen"], self.settings.window))

    def _slots(self) -> Ints:
        """Those of the window's records, oldest first."""
        seen = int(self.header[0]["seen"])
        return np.arange(seen - self._size(), seen) % int(self.settings.window)

    def _assemble(self) -> None:
        settings, rules = self.settings, self.rules
        limits = np.array([(settings.min_confidence, settings.max_tests, settings.skip_redundant)], LIMITS)
        search = new_search(limits, rules, settings.window)
        scratch = np.empty_like(search.pattern), np.empty_like(search.matched), np.empty(self.shape.n_classes)
        self.model = Model(self.header, self.detectors, self.bins, rules, self.window, search, *scratch)

    def _recount(self, size: int) -> None:
        """Derive the codes, the REC-tree and every count from the latest `size` raw rows."""
        used = self._slots_used()
        bin_rows(self.bins, self.window.rows[:used], self.window.codes[:used])
        clear_trie(self.window)
        self.rules.counts[:] = self.rules.nodes["total"] = self.rules.nodes["flagged"] = 0
        recount(self.model, size)

    def _mine(self) -> None:
        nodes, seen = self.rules.nodes, int(self.header[0]["seen"])
        cells = np.flatnonzero((nodes["length"] == 1) & (self.rules.counts >= self.model.search.needed).any(axis=1))
        cells = cells[np.argsort(-nodes["flagged"][cells], kind="stable")]
        mine(self.model, cells, _MINING_EFFORT * self.settings.search_effort * seen)
        self.header["mine_at"] = min(seen * _MINING_GROWTH, self.settings.window)
        if seen == self.settings.window:  # The misses so far were those of an unfinished model.
            self.window.flags[:] = False
            self.window.nodes["flagged"] = nodes["flagged"] = nodes["gained"] = 0

    def _note_change(self, position: int) -> None:
        found, slots = self.detectors[0], self._slots()
        later = min(int(found["delay"]), len(slots))
        cells = moved_cells(self.window, slots[:-later], slots[-later:], self.rules.cells.shape[1])
        change = Change(position, int(found["delay"]), float(found["before"]), float(found["after"]), {})
        # Edges may be drawn again before the call to `run` ends.
        self._changes.append((change, cells, self.bins._replace(edges=self.bins.edges.copy())))
        self.header["changed_at"] = self.header["seen"]
        if self.settings.forget_on_change:
            self._recount(later)
