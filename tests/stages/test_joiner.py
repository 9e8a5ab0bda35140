import contextlib
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tideturn.pipeline.state import pack, unpack
from tideturn.pipeline.store import DiskStore, Store
from tideturn.stages.joiner import Joiner
from tideturn.stages.messages import LabelNotes, Routing, RowNotes, by_joiner, encoded, join_keys
from tideturn.stages.waits import WaitQueue

NOW, YEAR = 1.8e9, 365 * 86_400
PAST = NOW - 3 * YEAR


class Feed:
    """Gives a joiner one record at a time, and notes (row, label) for each lesson. Times count from `start`."""

    def __init__(self, store=None, start=PAST, **routing):
        self.store, self.start, self.lessons = store or Store(), start, []
        self.joiner = Joiner(self.store, Routing(**{"label_wait": "100s"} | routing))

    @property
    def counts(self):
        return {outcome: count for outcome, count in self.joiner.counts.items() if count}

    def give(self, record):
        for _, lessons in self.joiner.join(record, NOW):
            self.lessons += zip(map(int, lessons.references), lessons.labels, strict=True)

    def row(self, number, time=None, partition=0, name=None, epoch=0):
        time = self.start + (number if time is None else time)
        self.give(RowNotes(0, epoch, partition, join_keys([str(name or number)]), [time], [b"%d" % number]))

    def label(self, number, label, time):
        self.give(LabelNotes(join_keys([str(number)]), [self.start + time], [label]))

    def sweep(self):
        for of_labels in (False, True):
            self.give(self.joiner.due(of_labels)[0])

    def restart(self):
        self.store.flush()
        manifest, segments = pack(self.joiner.state())
        self.joiner = Joiner(self.store, Routing(), state=unpack(manifest, segments.__getitem__))


@pytest.mark.parametrize("default", [None, "honest"])
def test_lessons_and_counts_equal_a_recount_through_restarts(tmp_path, default):
    with contextlib.closing(DiskStore(tmp_path)) as store:
        rng, feed = np.random.default_rng(0), Feed(store, label_wait="1500s", default_label=default)
        delays = {row: int(rng.integers(-200, 1400)) for row in range(200, 5000) if rng.random() < 0.3}
        events = [(row, row, False) for row in range(5000)] + [(row + d + 0.5, row, True) for row, d in delays.items()]
        events += [(time + 0.7, 10**6 + time, True) for time in range(10)]  # Orphans.
        events += [(row + d + 0.6, row, True) for row, d in list(delays.items())[:7]]  # Duplicates.
        for step, (time, row, is_label) in enumerate(sorted(events)):
            feed.label(row, "fraud", time) if is_label else feed.row(row)
            if step % 37 == 0:
                feed.sweep()
            if step % 701 == 0:
                feed.restart()
        feed.give(feed.joiner.due(False, 10_000)[0])
        feed.give(feed.joiner.due(True, 10_000)[0])
        expected = [(row, "fraud" if row in delays else default) for row in range(5000)]
        assert (feed.lessons if default else sorted(feed.lessons, key=lambda lesson: lesson[0])) == expected
        counts = {"joined": len(delays), "defaulted" if default else "expired": 5000 - len(delays)}
        assert feed.counts == counts | {"orphan_labels": 10, "duplicate_labels": 7}
        assert not list(store.items()) and feed.joiner.tallies.since == 0


def wild_times(kind, n_rows):
    rng = np.random.default_rng(0)
    return {
        "the same": np.full(n_rows, 75.0 * YEAR),
        "a running clock": 75.0 * YEAR + np.arange(n_rows),
        "rising by years": YEAR * (75.0 + np.arange(n_rows)),
        "scattered": rng.uniform(10, 500, n_rows) * YEAR,
        "long ago": -40.0 * YEAR + np.arange(n_rows),
    }[kind].tolist()


@pytest.mark.parametrize("start", [PAST, NOW - 300], ids=["replayed", "live"])
@pytest.mark.parametrize("place", [0, 50], ids=["first", "later"])
@pytest.mark.parametrize("partition", [0, 1], ids=["mixed in", "apart"])
@pytest.mark.parametrize("n_wild", [1, 2, 300])
@pytest.mark.parametrize("kind", ["the same", "a running clock", "rising by years", "scattered", "long ago"])
def test_no_number_of_wild_times_ends_other_waits_or_stops_the_clock(kind, n_wild, partition, place, start):
    feed = Feed(start=start, default_label=0)
    for row in range(300):
        for number, time in enumerate(wild_times(kind, n_wild) if row == place else (), 1000):
            feed.row(number, time, partition)
            feed.sweep()
        feed.row(row)
        feed.sweep()
        assert all(ended >= 1000 or ended < row - 100 for ended, _ in feed.lessons[-3:])
    assert [row for row, _ in feed.lessons if row < 1000] == list(range(198))


def test_a_device_with_a_wrong_or_a_stopped_clock_among_the_others():
    feed = Feed(default_label=0)
    for row in range(300):
        for number, time in enumerate([75.0 * YEAR + row] * 3 + [20.0] * 3):
            feed.row(1000 + 6 * row + number, time)
        feed.row(row)
        feed.sweep()
    ended = [row for row, _ in feed.lessons if row < 1000]
    assert ended == list(range(len(ended))) and 180 < len(ended) < 200


@pytest.mark.parametrize("start", [PAST, NOW + 5 * YEAR], ids=["past", "future"])
@pytest.mark.parametrize("spacing", [1, 60, 5000])
def test_waits_end_however_slow_the_stream_and_after_a_gap(spacing, start):
    feed = Feed(start=start, default_label=0)
    times = spacing * np.arange(600) + 30_000 * (np.arange(600) >= 300)
    for row, time in enumerate(times.tolist()):
        feed.row(row, time)
        feed.sweep()
        assert all(times[ended] < time - 100 for ended, _ in feed.lessons[-3:])
    assert set(range(480)) <= {row for row, _ in feed.lessons}


def test_a_row_with_no_time_or_an_old_one_gets_an_ordinary_wait():
    feed = Feed(default_label=0)
    for row in range(250):
        feed.row(row, {160: math.nan, 161: 5}.get(row))
        feed.sweep()
    assert [row for row, _ in feed.lessons] == list(range(148))


def test_a_sweep_spares_what_came_after_it_was_planned():
    feed = Feed(default_label=0)
    for row in range(200):
        feed.row(row)
    sweep, _ = feed.joiner.due(False)
    feed.row(1000, 5, partition=1)
    feed.give(sweep)
    assert [row for row, _ in feed.lessons] == list(range(98))


def test_eviction_teaches_neither_the_labelled_rows_nor_the_others():
    feed = Feed(default_label="honest", max_waiting=50)
    for row in range(400):
        feed.row(row)
        if row % 10 == 0:
            feed.label(row, "fraud", row)
        feed.sweep()
    assert feed.lessons == [(row, None) for row in range(350)]
    assert "max_waiting" in feed.joiner.eviction_warning()


def test_a_row_whose_early_label_may_have_been_evicted_gets_no_default():
    feed = Feed(default_label="honest", max_waiting=150)
    for row in range(0, 2000, 10):
        feed.label(row, "fraud", row + 5)
    for row in range(2200):
        feed.row(row)
        feed.sweep()
    taught = {row: label for row, label in feed.lessons if label and row < 2000}
    assert taught == {row: "honest" if row % 10 else "fraud" for row in range(496, 2000)}


def test_a_repeated_row_replaces_one_that_waits_and_is_dropped_once_labelled():
    feed = Feed()
    feed.row(1, name="a")
    feed.row(2, name="a")
    feed.label("a", "yes", 3)
    feed.row(4, name="a")
    assert feed.lessons == [(1, None), (2, "yes"), (4, None)]
    assert feed.counts == {"joined": 1, "duplicate_rows": 2}


def test_after_the_models_were_reset_a_label_for_a_forgotten_row_has_not_joined():
    feed = Feed()
    feed.row(1)
    feed.joiner.forget_rows(1)
    feed.row(2)
    feed.row(3, epoch=1)
    for row in (1, 3):
        feed.label(row, "yes", 5)
    assert feed.lessons == [(3, "yes")] and feed.counts == {"joined": 1, "evicted": 2, "orphan_labels": 1}


@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 100), st.integers(1, 600)), max_size=12), st.randoms())
def test_the_queue_pops_what_a_plain_list_would(steps, rng):
    queue, plain = WaitQueue(Store(), b"q", {}), {}
    for n_pushed, until, most in steps:
        new = {b"%d" % (queue.n_arrived + n): float(rng.randrange(100)) for n in range(n_pushed)}
        queue.push(list(new), np.array(list(new.values())))
        plain |= new
        due = {key for key, start in plain.items() if 10 <= start <= until}
        assert queue.count_within([(10, until)]) >= len(due)
        ids, starts = queue.pop([(10, until)], queue.n_arrived, most)
        assert set(ids) <= due and len(set(ids)) == min(most, len(due))
        assert [plain.pop(key) for key in ids] == starts.tolist() == sorted(starts) and len(queue) == len(plain)


def test_ids_are_dealt_out_evenly_and_a_large_message_is_cut():
    ids = join_keys([f"{n:0900}" for n in range(4000)])
    parts = dict(by_joiner(LabelNotes(ids, [0.0] * 4000, list(range(4000))), 4))
    assert all(900 < len(part.ids) < 1100 and part.ids == [ids[n] for n in part.labels] for part in parts.values())
    assert Counter(len(each) < 1e6 for each in encoded(LabelNotes(ids, [0.0] * 4000, [1] * 4000))).keys() == {True}
