"""The second stage of `boost` and `auto`: its parts against brute force, and the whole against scikit-learn's trees."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from tests.kit import Driver, messy_stream, run_learner, shaped_learner
from tideturn import Classifier, Regressor
from tideturn.learners.boosting import growing, table
from tideturn.learners.boosting.booster import add_row, new_booster, resized_booster
from tideturn.learners.boosting.trees import DEPTH, N_LEAVES
from tideturn.learners.boosting.window import N_ROWS, fit_column
from tideturn.pipeline.state import state_bytes


def stage_of(model):
    return model._pipeline.task.learner.second._stage


def test_each_split_is_the_best_that_brute_force_finds():
    rng, booster = np.random.default_rng(0), resized_booster(new_booster(1), 4, 1, 1e6)
    rows = rng.integers(12, size=(2000, 4)).astype(np.float32)
    rows[rng.random(rows.shape) < 0.1] = np.nan
    targets = np.sin(np.nan_to_num(rows, nan=5) @ [1, 0.5, 0.2, 0]) + 0.1 * rng.normal(size=2000)
    for row, target in zip(rows, targets, strict=True):
        add_row(booster, row, np.zeros(1), target, 1.0, 1.0, np.zeros(1))
    for column in range(4):
        fit_column(booster.window, column, 64, 0)
    growing.regrow(booster.work, booster.window, booster.trees, 0, True, 0)
    drawn = booster.work.rows[:1500]
    rows, slopes, nodes = rows[drawn], targets[drawn].clip(-1, 1), np.ones(1500, int)

    def merit(inside, right):
        return sum(slopes[side].sum() ** 2 / (side.sum() + 20) for side in (inside & right, inside & ~right))

    columns, thresholds = booster.trees.columns[0], booster.trees.thresholds[0]
    for level in range(DEPTH):
        goes_right = rows[np.arange(1500), columns[nodes]] > thresholds[nodes]
        for inside in (nodes == node for node in range(1 << level, 2 << level)):
            best = max(merit(inside, rows[:, column] > edge) for column in range(4) for edge in range(-1, 12))
            assert inside.sum() <= 4 or merit(inside, goes_right) == pytest.approx(best, rel=1e-3, abs=1e-4)
        nodes = 2 * nodes + goes_right
    assert np.array_equal(booster.trees.leaves[0, drawn], nodes - N_LEAVES)


def test_the_totals_of_the_window_are_those_of_a_plain_walk_after_it_has_filled():
    driver = Driver(learner="boost", settings={"max_megabytes": 2, "trees": 9}).send(messy_stream(0, 5000))
    _, window, trees, _ = driver.pipeline.task.learner.second._stage.booster
    assert window.counts[N_ROWS] == len(window.values) < 2000
    totals, rows = np.zeros(trees.totals.shape), np.arange(len(window.values))
    for columns, thresholds, values in zip(trees.columns, trees.thresholds, trees.values, strict=True):
        nodes = np.ones(len(rows), int)
        for _ in range(DEPTH):
            nodes = 2 * nodes + (window.values[rows, columns[nodes]] > thresholds[nodes])
        totals += values[nodes - N_LEAVES]
    assert totals.any() and np.array_equal(totals, trees.totals)


def test_the_statistics_are_those_of_the_labels_that_have_come():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": rng.integers(40, size=900)})
    labels = np.r_[0, 1, rng.random(898) < frame["shop"][2:] / 40].astype(int)
    stage = stage_of(Classifier("boost", label_delay=300).partial_fit(frame, labels))
    entries = stage.table.entries[stage.table.keys != 0][:, [table.COUNT, table.MEAN]]
    known = pd.Series(labels[:600]).groupby(frame["shop"][:600]).agg(["size", "mean"]).to_numpy()
    assert all(np.isclose(entries, shop, atol=1e-5).all(axis=1).any() for shop in known)


def test_it_learns_interactions_about_as_well_as_trees_that_are_fitted_in_a_batch():
    rng = np.random.default_rng(0)
    rows = rng.random((14_000, 10))
    targets = 10 * np.sin(3 * rows[:, 0] * rows[:, 1]) + 8 * (rows[:, 2] > 0.6) * (rows[:, 3] < 0.3)
    targets += rng.normal(size=14_000)
    ours, theirs = (
        np.abs(model.fit(rows[:12_000], targets[:12_000]).predict(rows[12_000:]) - targets[12_000:]).mean()
        for model in (Regressor("boost"), HistGradientBoostingRegressor(random_state=0))
    )
    assert ours < 1.2 * theirs


def test_ever_new_ids_take_no_more_memory_and_do_not_wear_out_those_that_recur():
    rng, model, sizes = np.random.default_rng(0), Classifier("boost", max_megabytes=4, trees=8), []
    for _ in range(3):
        shops = rng.integers(500, size=40_000)
        labels = shops * 7919 % 13 < 6
        frame = pd.DataFrame({"shop": shops, "visit": rng.integers(10**15, size=40_000)})
        accuracy = (model.test_then_train(frame, labels) == labels).mean()
        sizes.append(state_bytes(model.__getstate__()))
    assert accuracy > 0.99 and sizes[2] == pytest.approx(sizes[1], rel=0.01) and sizes[2] < 4e6


def test_fine_boundaries_are_still_known_when_the_inputs_come_back():
    rng = np.random.default_rng(0)
    places = np.repeat([0, 1, 0, 1, 1, 1, 0], [500, 500, 4000, 3000, 3000, 3000, 300])
    rows = rng.random((len(places), 2)) + np.c_[places, 0 * places]
    labels = (np.hypot(*rows.T) // 0.15).astype(int) % 3
    said = run_learner(shaped_learner("auto", [0, 0], 3), rows, labels).argmax(axis=1)
    assert (said == labels)[-300:].mean() > 0.8


def test_a_target_that_is_mostly_zero_is_not_forecast_as_zero():
    rng = np.random.default_rng(0)
    sales = rng.poisson(0.3, 8000).astype(float)
    predictions = Regressor().test_then_train(rng.normal(size=(8000, 2)), sales)
    first_stage = Regressor()
    first_stage._pipeline.task.learner.second.run = lambda *_: None
    least = min(
        0.75 * sales.mean(), 0.95 * first_stage.test_then_train(rng.normal(size=(8000, 2)), sales)[2000:].mean()
    )
    assert predictions[2000:].mean() > least


def test_the_description_names_the_inputs_that_the_trees_use():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(6000, 9)), columns=list("abcdefghi"))
    model = Classifier("boost").partial_fit(frame, (frame["c"] > 0.5) ^ (frame["g"] > 0.2)).describe()["model"]
    fields = [each["input"] for each in model["tree_inputs"] if each["input"] in frame]
    assert set(fields[:2]) == {"c", "g"} and model["second_stage_share"] > 0.5
