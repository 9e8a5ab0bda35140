"""The default regressor trusts its latest targets only while they are about as fresh as usual."""

import numpy as np
import pytest

from tests.kit import Driver
from tideturn import Regressor
from tideturn.learners.blend.regressor import AutoRegressor


def lingering(n_rows, memory=0.98, seed=0):
    """Rows, the part of the targets that they explain, and the targets, whose other part lingers."""
    rng, level = np.random.default_rng(seed), np.zeros(n_rows)
    for row in range(1, n_rows):
        level[row] = memory * level[row - 1] + rng.normal()
    rows = rng.normal(size=(n_rows, 2))
    return rows, 3 * rows[:, 0], 3 * rows[:, 0] + level


def with_and_without_ages(monkeypatch, rows, targets, **options):
    aged = Regressor(**options).test_then_train(rows, targets)
    monkeypatch.setattr(AutoRegressor, "leans_on_recent_labels", False)
    return aged[1:], Regressor(**options).test_then_train(rows, targets)[1:]


def test_once_labels_stop_the_last_level_gives_way(monkeypatch):
    rows, explained, targets = lingering(5000)
    targets[2990:3000], targets[3000:] = explained[2990:3000] + 15, np.nan
    aged, ageless = (each - explained[1:] for each in with_and_without_ages(monkeypatch, rows, targets))
    assert np.array_equal(aged[:3000], ageless[:3000], equal_nan=True)
    assert np.abs(ageless[3500:]).mean() > 12
    assert np.abs(aged[3500:]).mean() < 3


@pytest.mark.parametrize("memory", [0.7, -0.7])
def test_a_small_part_that_lingers_or_alternates_is_not_echoed(monkeypatch, memory):
    rows, explained, targets = lingering(5000, memory)
    targets += 5 * explained
    targets[2999], targets[3000:] = 6 * explained[2999] + 4, np.nan
    aged, ageless = (each - 6 * explained[1:] for each in with_and_without_ages(monkeypatch, rows, targets))
    assert np.abs(aged[3100:]).mean() < 0.6 and np.abs(ageless[3100:]).mean() > 2


@pytest.mark.parametrize(("every", "options"), [(1, {"label_delay": 30}), (1, {"horizon": 10}), (20, {})])
def test_labels_that_are_regularly_late_or_sparse_lose_nothing(monkeypatch, every, options):
    rows, _, targets = lingering(8000, memory=0.998)
    targets[np.arange(8000) % every > 0] = np.nan
    assert np.array_equal(*with_and_without_ages(monkeypatch, rows, targets, **options), equal_nan=True)


@pytest.mark.parametrize("seed", range(3))
def test_without_serial_dependence_the_age_changes_no_bit(monkeypatch, seed):
    rows, _, targets = lingering(6000, memory=0, seed=seed)
    targets = np.where(np.arange(6000) % 200 < 150, targets**3, np.nan)
    assert np.array_equal(*with_and_without_ages(monkeypatch, rows, targets))


def test_while_labels_go_stale_splits_saving_and_single_rows_change_no_bit():
    rows, _, targets = lingering(1500)
    records = [
        {"x": x, "label": y if row % 500 < 400 else None}
        for row, (x, y) in enumerate(zip(rows[:, 0].tolist(), targets.tolist(), strict=True))
    ]
    whole, split, single, singly = Driver(task="regression").send(records), Driver(task="regression"), Regressor(), []
    for first in range(0, len(records), 137):
        split.send(records[first : first + 137]).save_and_load()
    for record in records:
        singly.append(single.predict_one({"x": record["x"]}))
        single.learn_one({"x": record["x"]}, record["label"])
    assert split.predictions == whole.predictions
    assert singly == [message["prediction"] for message in whole.predictions]
