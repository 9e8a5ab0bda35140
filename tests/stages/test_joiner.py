import contextlib
import json

import msgspec
import numpy as np
import pytest

from tideturn.pipeline.store import Store
from tideturn.stages.joiner import Joiner
from tideturn.stages.messages import Arrival, Entry, Routing


class Feed:
    """Gives a joiner one record at a time, and notes (row offset, label) for each lesson."""

    def __init__(self, store, **routing):
        self.store, self.joiner, self.lessons = store, Joiner(store), []
        self.routing = Routing(**{"label_wait": "100s"} | routing)

    def give(self, entry, from_labels=False, partition=0, n_partitions=1, behind=False):
        arrival = Arrival(from_labels, partition, n_partitions, behind, 0, self.routing, [entry] if entry else [])
        self.lessons += [(each.offset, each.label) for p in self.joiner.join(arrival).values() for each in p.lessons]

    def row(self, number, time=None):
        self.give(Entry(str(number), number if time is None else time, number, None, b"{}", None))

    def label(self, number, label, time, **place):
        self.give(Entry(str(number), time, 0, None, None, label), bool(self.routing.labels), **place)

    def restart(self):
        self.store.flush()
        self.joiner = Joiner(self.store, json.loads(msgspec.json.encode(self.joiner.metadata())))


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path)) as store:
        yield store


@pytest.mark.parametrize("default", [None, "honest"])
def test_lessons_and_counts_equal_a_recount_through_restarts(store, default):
    rng, feed = np.random.default_rng(0), Feed(store, label_wait="1500s", default_label=default)
    delays = {row: int(rng.integers(-200, 1400)) for row in range(200, 5000) if rng.random() < 0.3}
    events = [(row, row, False) for row in range(5000)] + [(row + d + 0.5, row, True) for row, d in delays.items()]
    events += [(time + 0.7, 10**6 + time, True) for time in range(10)]  # Orphans.
    events += [(row + d + 0.6, row, True) for row, d in list(delays.items())[:7]]  # Duplicates.
    for step, (time, row, is_label) in enumerate(sorted(events)):
        feed.label(row, "fraud", time) if is_label else feed.row(row)
        if step % 701 == 0:
            feed.restart()
    for time in (9000, 9001):
        feed.give(Entry(None, time, 0, None, b"{}", None))
    expected = [(row, "fraud" if row in delays else default) for row in range(5000)]
    assert (feed.lessons if default else sorted(feed.lessons, key=lambda lesson: lesson[0])) == expected
    counts = {"joined": len(delays), "defaulted" if default else "expired": 5000 - len(delays)}
    assert {k: v for k, v in feed.joiner.counts.items() if v} == counts | {"orphan_labels": 10, "duplicate_labels": 7}
    store.flush()
    assert len(list(store._disk.keys())) == 1  # Only its version is left.


@pytest.mark.parametrize("wild", [4e9, -4e9])
def test_lone_wild_times_expire_nothing_and_block_nothing(store, wild):
    feed = Feed(store, default_label=0)
    for row in range(90):
        feed.row(row, wild if row in (20, 22) else None)
    assert feed.lessons == []
    for row in range(90, 200):
        feed.row(row)
    assert [offset for offset, _ in feed.lessons if offset not in (20, 22)] == [
        r for r in range(98) if r not in (20, 22)
    ]


def test_rows_with_no_time_move_no_clock(store):
    feed = Feed(store, default_label=0)
    for row in range(150):
        feed.give(Entry(str(row), 2e9, row, None, b"{}", None, is_timed=False)) if row in (60, 61) else feed.row(row)
    assert [offset for offset, _ in feed.lessons] == list(range(48))


def test_rows_wait_for_the_slower_source_and_its_slowest_partition(store):
    feed = Feed(store, labels="labels", default_label=0)
    for row in range(1000):
        feed.row(row)
    for time in (900, 901):
        feed.label(time, 1, time, partition=0, n_partitions=2)
    assert feed.lessons == []
    feed.label(3, 1, 50, partition=1, n_partitions=2, behind=True)
    assert feed.lessons == []
    feed.give(None, True, partition=1, n_partitions=2)
    assert feed.lessons == [(row, int(row == 3)) for row in range(800)]


def test_eviction_never_implies_a_label_and_a_repeated_row_is_counted(store):
    feed = Feed(store, default_label=0, max_waiting=5)
    for row in [*range(8), 7]:
        feed.row(row)
    assert feed.lessons == [(0, None), (1, None), (2, None)]
    assert (feed.joiner.counts["evicted"], feed.joiner.counts["duplicate_rows"]) == (3, 1)
