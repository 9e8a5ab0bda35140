"""The work of each row: predict, slide the window, and repair where the misses point."""

import math
from typing import NamedTuple

import numpy as np

from tideturn.learners.arithmetic import argmax
from tideturn.learners.base import UNLABELLED, Floats, Ints, Records
from tideturn.learners.binning import MISSING, Bins, Codes, bin_row
from tideturn.learners.binning import observe as observe_values
from tideturn.learners.compiling import entry_kernel, kernel
from tideturn.learners.detector import observe as observe_error
from tideturn.learners.rules.links import ROOT
from tideturn.learners.rules.rec_tree import CLASS_COLUMN, Window, insert_record, remove_record
from tideturn.learners.rules.rs_tree import Rules, count, delete_pattern, match
from tideturn.learners.rules.search import Search, grow_rules, is_valid
from tideturn.learners.rules.voting import add_votes, adjust_votes, balance_classes, best_rule, follow_rule, strength_of

# Why `run_rows` has stopped early; it may be for several reasons.
REFIT, MINE, CHANGE = 1, 2, 4

_FEWEST_RECORDS = 5  # For a rule, where a short window or a rare class would make any record frequent.
_SWEEPS_PER_WINDOW = 8
_TRUST_RATE = 0.01
_BOOST_ROWS = 200.0  # Votes move faster for about this long after the start and after a change,
_BOOST = 16.0  # by up to this many times their usual rate.

# It is stored, so it must have no padding: NumPy leaves those bytes of a copy as it finds them.
HEADER = np.dtype(
    [
        ("min_support", "f8"),
        ("learning_rate", "f8"),
        ("trust", "f8"),  # The learned weight of the best rule's own confidence.
        ("search_effort", "i8"),
        ("seen", "i8"),  # Record n is in slot n % window.
        ("mine_at", "i8"),
        ("changed_at", "i8"),
        ("credit", "i8"),  # Search work that is earned and not yet spent.
        ("per_class", "?"),
        ("weighted", "?"),
    ]
)


class Model(NamedTuple):
    header: Records  # One HEADER.
    detectors: Records  # One DETECTOR.
    bins: Bins
    rules: Rules
    window: Window
    search: Search
    codes: Codes  # Scratch: the present row's,
    matched: Ints  # its nodes,
    votes: Floats  # and their probabilities.


@entry_kernel
def run_rows(model: Model, rows: Floats, labels: Ints, probabilities: Floats, first: int) -> tuple[int, int]:
    """Returns how many rows are done, and what Python must see to before the next."""
    header, rules, search = model.header[0], model.rules, model.search
    for i in range(first, len(rows)):
        bin_row(model.bins, rows[i], model.codes)
        matched = model.matched[: match(rules, model.codes, model.matched)]
        best, favourite = best_rule(rules, search, matched, header["per_class"])
        strength = strength_of(rules, best, favourite)
        if header["weighted"]:
            add_votes(rules, matched, favourite, header["trust"] * strength, model.votes)
            for label in range(len(model.votes)):
                probabilities[i, label] = model.votes[label]
            if header["per_class"]:
                balance_classes(rules, probabilities[i])
        else:
            follow_rule(rules, best, favourite, probabilities[i])
        if labels[i] == UNLABELLED:
            continue
        if header["weighted"]:
            boost = 1 + _BOOST * _BOOST_ROWS / (_BOOST_ROWS + header["seen"] - header["changed_at"])
            adjust_votes(rules, model.bins, matched, model.votes, labels[i], header["learning_rate"] * boost)
            header["trust"] += _TRUST_RATE * strength * ((favourite == labels[i]) - model.votes[favourite])
        wrong = argmax(probabilities[i]) != labels[i]
        _learn(model, rows[i], labels[i], matched, wrong or best == ROOT)
        due = REFIT * observe_values(model.bins, rows[i]) + MINE * (header["seen"] == header["mine_at"])
        due += CHANGE * observe_error(model.detectors[0], 1.0 * wrong)
        if due:
            return i + 1, due
    return len(rows), 0


@entry_kernel
def recount(model: Model, size: int) -> None:
    """Replay the latest `size` records into an empty trie and zeroed counts."""
    window, seen = model.window, model.header[0]["seen"]
    for number in range(seen - size, seen):
        slot = number % len(window.rows)
        insert_record(window, slot)
        _count_slot(model, slot, np.int64(1))
    set_thresholds(model)


@entry_kernel
def mine(model: Model, cells: Ints, allowance: int) -> None:
    """Search from each of `cells` in turn. Each may use a few times its share of what is left."""
    _sweep(model)
    for position, cell in enumerate(cells):
        share = allowance // max(1, (len(cells) - position) // 4)
        if allowance > 0 and model.rules.nodes[ROOT]["sibling"] != ROOT:
            allowance -= grow_rules(model.rules, model.window, model.search, cell, np.bool_(False), share)


@kernel
def _learn(model: Model, row: Floats, label: int, matched: Ints, flagged: bool) -> None:
    header, rules, window = model.header[0], model.rules, model.window
    capacity = len(window.rows)
    slot = header["seen"] % capacity
    if rules.nodes[ROOT]["total"] == capacity:
        remove_record(window, slot)
        _count_slot(model, slot, np.int64(-1))
    for feature in range(len(row)):
        window.rows[slot, feature], window.codes[slot, feature] = row[feature], model.codes[feature]
    window.codes[slot, CLASS_COLUMN], window.flags[slot] = label, flagged
    insert_record(window, slot)
    count(rules, matched, label, flagged, np.int64(1))
    header["seen"] += 1
    header["credit"] = min(header["credit"] + header["search_effort"], header["search_effort"] * capacity)
    set_thresholds(model)
    if header["seen"] % max(1, capacity // _SWEEPS_PER_WINDOW) == 0:
        _sweep(model)
    if flagged:
        _repair(model, label)


@kernel
def _count_slot(model: Model, slot: int, step: np.int64) -> None:
    codes, matched = model.window.codes[slot], model.search.matched
    n_matched = match(model.rules, codes, matched)
    count(model.rules, matched[:n_matched], codes[CLASS_COLUMN], model.window.flags[slot], step)


@kernel
def set_thresholds(model: Model) -> None:
    header, rules = model.header[0], model.rules
    fewest = max(1, min(_FEWEST_RECORDS, math.ceil(header["min_support"] * len(model.window.rows) - 1e-9)))
    for label in range(len(model.search.needed)):
        base = rules.counts[ROOT, label] if header["per_class"] else rules.nodes[ROOT]["total"]
        model.search.needed[label] = max(fewest, math.ceil(header["min_support"] * base - 1e-9))


@kernel
def _repair(model: Model, label: int) -> None:
    """Search from those of a flagged record's cells that have gained enough, the largest gain first."""
    header, rules = model.header[0], model.rules
    for feature, code in enumerate(model.codes):
        if code != MISSING:
            rules.nodes[rules.cells[feature, code]]["gained"] += 1
    enough = (model.search.needed[label] + 1) // 2
    allowance = header["search_effort"] * max(len(model.window.rows) // _SWEEPS_PER_WINDOW, 1)
    while header["credit"] > 0 and rules.nodes[ROOT]["sibling"] != ROOT:
        best, most = ROOT, enough - 1
        for feature, code in enumerate(model.codes):
            if code != MISSING and rules.nodes[rules.cells[feature, code]]["gained"] > most:
                best = rules.cells[feature, code]
                most = rules.nodes[best]["gained"]
        if best == ROOT:
            return
        rules.nodes[best]["gained"] = 0
        header["credit"] -= grow_rules(rules, model.window, model.search, best, np.bool_(True), allowance)


@kernel
def _sweep(model: Model) -> None:
    """Delete infrequent patterns, and dormant ones too if there is no room."""
    rules, search = model.rules, model.search
    full = rules.nodes[ROOT]["sibling"] == ROOT
    for index in range(len(rules.nodes)):
        if rules.nodes[index]["length"] > 1:
            kept = False
            for label in range(len(search.needed)):
                counts = rules.counts[index]
                frequent = counts[label] >= search.needed[label]
                kept |= is_valid(search, counts, rules.nodes[index]["total"], label) if full else frequent
            if not kept:
                delete_pattern(rules.nodes, index)
