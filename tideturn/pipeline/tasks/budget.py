"""`alert_rate`: flagging a steady share of rows as a class, whatever the probabilities' level.

A row is flagged if its probability is among the highest of late. The *debt*, flags given less flags due, narrows or
widens that share, and is kept within `_MOST_DEBT` either way.
"""

import math

import numpy as np

from tideturn.learners.base import Arrays, Floats, Ints
from tideturn.learners.compiling import entry_kernel, inline_kernel
from tideturn.learners.hashing import mixed

_N_BINS, _WIDEST_ODDS = 4096, 24.0  # The bins are even in the logarithm of the odds.
# A budget's line. The rest is a Fenwick tree of the fading counts, from the highest probability down.
_RATE, _DEBT, _N_ROWS, _WEIGHT, _TREE = range(5)
_FLAGS_REMEMBERED = 50.0
_MOST_DEBT, _EASY_DEBT = 18.0, 10.0


@inline_kernel
def _count_before(tree: Floats, place: int) -> float:
    total = 0.0
    while place:
        total, place = total + tree[place - 1], place & place - 1
    return total


@inline_kernel
def _is_flagged(budget: Floats, chance: float, may_flag: bool, in_stream: bool) -> bool:
    tree, rate, debt = budget[_TREE:], budget[_RATE], budget[_DEBT]
    odds = min(max(math.log((chance + 1e-300) / (max(1.0 - chance, 0.0) + 1e-300)), -_WIDEST_ODDS), _WIDEST_ODDS)
    place = min(int((_WIDEST_ODDS - odds) / (2 * _WIDEST_ODDS) * _N_BINS), _N_BINS - 1)
    higher, weight = _count_before(tree, place), budget[_WEIGHT]
    # Equal probabilities, of which a tree gives many, are told apart by lot.
    lot = (mixed(2, int(budget[_N_ROWS])) & 0xFFFFFF) / 0x1000000
    rank = (higher + lot * (_count_before(tree, place + 1) - higher + weight)) / (tree[_N_BINS - 1] + weight)
    share = rate * math.exp(-debt / _EASY_DEBT)
    if debt < -_EASY_DEBT:
        share = min(share, 1.0) ** ((_MOST_DEBT + debt) / (_MOST_DEBT - _EASY_DEBT))
    flagged = may_flag and rank < share and debt < _MOST_DEBT - 1
    if in_stream:
        budget[_DEBT], budget[_N_ROWS] = max(debt + flagged - rate, -_MOST_DEBT), budget[_N_ROWS] + 1
        while place < _N_BINS:
            tree[place], place = tree[place] + weight, place | place + 1
        # Each row weighs more than the last, which fades the old ones without touching every bin.
        budget[_WEIGHT] = weight * (1.0 + rate / _FLAGS_REMEMBERED)
        if weight > 1e6:
            for k in range(_WEIGHT, len(budget)):
                budget[k] = budget[k] * 1e-6 + 1e-200
    return flagged


@entry_kernel
def _flag_rows(budgets: Floats, codes: Ints, probabilities: Floats, in_stream: bool, flags: Ints) -> None:
    for i in range(len(probabilities)):
        flags[i] = -1
        for b in range(len(codes)):
            # A row that was predicted before there was any model has no probabilities at all.
            is_known = 0 <= codes[b] < probabilities.shape[1] and sum(probabilities[i]) > 0
            if is_known and _is_flagged(budgets[b], probabilities[i, codes[b]], flags[i] < 0, in_stream):
                flags[i] = codes[b]


class Budgets:
    """One for each class under `alert_rate`, in the order of their names."""

    def __init__(self, rates: dict[str, float]) -> None:
        self.labels = sorted(rates)
        self.codes = np.full(len(rates), -1)  # Of those classes; the task sets them as it meets each.
        self._budgets = np.zeros((len(rates), _TREE + _N_BINS))
        self._budgets[:, _RATE], self._budgets[:, _WEIGHT] = [rates[label] for label in self.labels], 1.0

    def flag(self, probabilities: Floats, in_stream: bool) -> Ints:
        """Each row's flagged class, or -1. Rows that are not `in_stream` are queries, and leave no trace."""
        flags = np.empty(len(probabilities), np.int64)
        _flag_rows(self._budgets, self.codes, probabilities, in_stream, flags)
        return flags

    def state(self) -> Arrays:
        return {f"budget.{label}": budget for label, budget in zip(self.labels, self._budgets, strict=True)}

    def restore(self, arrays: Arrays) -> None:
        """A budget whose rate has changed keeps the probabilities that it has seen."""
        for name, budget in self.state().items():
            budget[_DEBT:] = arrays.get(name, budget)[_DEBT:]
