"""The tables of entities' histories: busy entities, wild times, and the bounds on memory."""

import numpy as np
import pytest

from tideturn.pipeline.features.histories import Histories, column_names
from tideturn.pipeline.features.windows import MAX_BUCKETS

WINDOWS, START = {"10m": 600, "1h": 3600, "1d": 86_400}, 1.7e9
NAMES = [name.removeprefix("e:") for name in column_names("e", "seconds", WINDOWS, ["n"], [])]


def new_histories(max_entities=1000, arrays=None):
    histories = Histories(max_entities, list(WINDOWS.values()), arrays)
    histories.widen(1, 0)
    return histories


def described(histories, keys, times, numbers=1.0):
    """By name, and with the logarithms undone."""
    keys, times, numbers = np.broadcast_arrays(np.asarray(keys, np.int64), np.asarray(times, float), numbers)
    hashes = keys * 0x1E3779B97F4A7C15 & (1 << 63) - 1
    table = histories.describe(hashes, times.copy(), numbers[:, None].copy(), np.zeros((len(keys), 0), np.int64), True)
    return dict(zip(NAMES, np.expm1(table.T), strict=True))


def exact_sums(times, numbers, seconds):
    totals = np.concatenate([[0], np.broadcast_to(numbers, len(times)).cumsum()])
    return totals[:-1] - totals[times.searchsorted(times - seconds, "right")]


def size_of(histories):
    return sum(array.nbytes for array in histories.state().values())


def test_a_busy_entitys_counts_and_sums_are_close():
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, 4 * 86_400, 400_000))
    times = START + times[rng.random(len(times)) < 0.6 + 0.4 * np.sin(times * 2 * np.pi / 86_400)]
    amounts, histories = rng.lognormal(size=len(times)), new_histories()
    found = described(histories, 1, times, amounts)
    for name, seconds in WINDOWS.items():
        for column, numbers, most in ((f"log_count_{name}", 1, 0.005), (f"n:log_sum_{name}", amounts, 0.01)):
            errors = np.abs(found[column] / exact_sums(times, numbers, seconds).clip(1e-9) - 1)[100:]
            assert errors.mean() < most and errors.max() < 25 * most
    assert found["log_seconds_since"][1:] == pytest.approx(np.diff(times))
    assert size_of(histories) < 4000


def test_in_bursts_only_the_edge_of_a_window_is_blurred():
    times = START + np.random.default_rng(0).lognormal(0, 2.5, 50_000).cumsum()
    found = described(new_histories(), 1, times)
    for name, seconds in WINDOWS.items():
        least, most = (exact_sums(times, 1, share * seconds) for share in (0.9, 1.1))
        assert (least - 1e-6 <= found[f"log_count_{name}"]).all() and (found[f"log_count_{name}"] <= most + 1e-6).all()


@pytest.mark.parametrize("step", [5, 3000])
def test_wild_times_cost_the_other_rows_nothing_but_their_own_absence(step):
    rng = np.random.default_rng(0)
    times, is_wild = START + step * np.arange(20_000.0), np.arange(20_000) % 50 == 49
    wild = rng.choice([-1, 1, np.nan], len(times)) * rng.uniform(1e8, 1e9, len(times))
    found = described(new_histories(), 1, times + np.where(is_wild, wild, 0))
    for name, seconds in WINDOWS.items():
        expected = exact_sums(times[~is_wild], 1, seconds)
        assert found[f"log_count_{name}"][~is_wild] == pytest.approx(expected, rel=0.03)


def test_the_stale_give_way_and_memory_stops_growing():
    histories, sizes = new_histories(1000), []
    for turn in range(4):
        keys = np.arange(turn * 50_000, (turn + 1) * 50_000)
        keys[::800] = -7  # One regular, among values that never come again.
        events = described(histories, keys, START + keys)["log_events"]
        assert events[::800] == pytest.approx(np.minimum(turn * 63 + np.arange(63), 100))
        sizes.append(size_of(histories))
    assert sizes[1] == sizes[3] < 150_000 and histories.n_cut_short
    assert described(histories, [199_999, 1], START)["log_events"] == pytest.approx([1, 0])


def test_a_full_pool_gives_the_same_whatever_the_batches_and_saves():
    rng = np.random.default_rng(0)
    keys, times = rng.integers(9, size=150).repeat(40), START + rng.normal(np.arange(6000), 50)
    whole, split, parts = new_histories(5), new_histories(5), []
    expected = described(whole, keys, times)
    for part in np.array_split(np.arange(6000), 97):
        split = new_histories(5, split.state())
        parts.append(described(split, keys[part], times[part]))
    for name in NAMES:
        np.testing.assert_array_equal(np.concatenate([part[name] for part in parts]), expected[name])
    assert [a.tobytes() for a in split.state().values()] == [a.tobytes() for a in whole.state().values()]
    assert len(whole.state()["pool"]) == 2 + MAX_BUCKETS + 16 * 5
