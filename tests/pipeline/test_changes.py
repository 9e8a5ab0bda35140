import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from tideturn import Classifier, Regressor
from tideturn.pipeline.changes.rises import fit_rise

N_ROWS, CHANGE = 16_000, 10_000
LATE = np.arange(N_ROWS) >= CHANGE


def table(seed=1, n_rows=N_ROWS):
    rng = np.random.default_rng(seed)
    columns = {name: rng.normal(size=n_rows) for name in "abcd"}
    return pd.DataFrame(columns | {"colour": rng.choice(["red", "green", "blue", "grey"], n_rows)}), rng


def noisy(truth, rng):
    return np.asarray(truth ^ (rng.random(len(truth)) < 0.1), int)


def events(X, y, **options):
    return Classifier("vfdt", **options).partial_fit(X, y).changes


def test_a_steady_stream_with_awkward_fields_is_quiet():
    X, rng = table(n_rows=200_000)
    X["b"], X["c"], X["d"] = np.exp(3 * X.b), X.c.where(X.c > -2) + 1e8, 1.0 * (X.d > 3)
    X.loc[[5, 50_000], "b"] = 1e12
    assert events(X, noisy(X.a > 0, rng)) == []


@pytest.mark.parametrize("field", ["c", "colour"])
def test_a_change_of_concept_is_one_event_that_says_when_how_much_and_where(field):
    X, rng = table()
    region = X.c > 0.675 if field == "c" else X.colour == "red"
    (event,) = events(X, noisy((X.a > 0) ^ (LATE & region), rng))
    assert (event["kind"], event["features"][0]) == ("shift", field)
    assert CHANGE < event["row"] < CHANGE + 400
    assert event["began"] == pytest.approx(CHANGE, abs=100)
    assert (event["error_before"], event["error_after"]) == pytest.approx((0.11, 0.33), abs=0.08)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("move", ["mean", "spread", "missing", "category"])
def test_a_moved_input_is_one_sampling_event(move, labelled):
    X, rng = table()
    field, values = {
        "mean": ("c", X.c + 0.7 * LATE),
        "spread": ("c", X.c * (1 + LATE)),
        "missing": ("c", X.c.where(~LATE | (X.d < 0.7))),
        "category": ("colour", X.colour.where(~LATE | (X.d < 0.3), "red")),
    }[move]
    X[field] = values
    (event,) = events(X, noisy(X.a > 0, rng) if labelled else [None] * N_ROWS)
    assert (event["kind"], event["features"]) == ("sampling", [field])
    assert event["began"] == pytest.approx(CHANGE, abs=600)


def test_cycles_trends_ids_and_walks_do_not_flood():
    X, rng = table(n_rows=200_000)
    row = np.arange(len(X))
    X["b"], X["c"], X["d"] = row, X.c.cumsum(), 0.2 * X.d + np.sin(row / 230)
    X["hour"], X["month"] = row // 60 % 24, (row // 3000 % 12).astype(str)
    assert len(events(X, noisy(X.a > 0, rng))) <= 6


def test_a_fall_in_error_is_no_event():
    X, rng = table()
    assert events(X, np.asarray((X.a > 0) ^ (rng.random(N_ROWS) < np.where(LATE, 0.05, 0.3)), int)) == []
    assert Regressor("linear").partial_fit(X, X.a + rng.normal(size=N_ROWS) * np.where(LATE, 0.1, 1)).changes == []


def test_halving_the_recall_of_a_rare_class_is_an_event():
    X, rng = table(n_rows=160_000)
    positive = rng.random(len(X)) < 0.002
    X["c"] += 8 * (positive & ((np.arange(len(X)) < 100_000) | (rng.random(len(X)) < 0.5)))
    (event,) = events(X, positive.astype(int))
    assert event["row"] > 100_000
    assert (event["class"], event["features"][0]) == (1, "c")
    assert event["error_after"] > event["error_before"] + 0.3


def test_a_regression_event_gives_the_mean_absolute_error_in_the_targets_units():
    X, rng = table()
    y = 1000 * (X.a + 2 * LATE * X.c + rng.normal(size=N_ROWS))
    y[3000] = 1e12
    (event,) = Regressor("linear").partial_fit(X, y).changes
    assert (event["kind"], event["features"][0]) == ("shift", "c")
    assert event["began"] == pytest.approx(CHANGE, abs=50)
    assert event["error_before"] == pytest.approx(800, rel=0.1)
    assert event["error_after"] > 1000


@pytest.mark.parametrize("gradual", [False, True])
def test_a_ramp_is_told_from_a_step(gradual):
    ages = np.arange(400)
    rate = 0.1 + 0.2 * (np.maximum(1 - ages / 80, 0) if gradual else ages < 80)
    losses = np.random.default_rng(1).binomial(16, rate)
    rise = fit_rise(np.column_stack([losses, np.full(400, 16.0)]), 1000, 5000)
    assert rise.gradual == gradual
    assert rise.rows_ago == pytest.approx(80 * 16, abs=300)


def test_batches_and_saving_change_no_event_while_the_rows_grow_wide():
    X, rng = table()
    X["d"] += np.arange(N_ROWS) > 6000
    y, records = noisy((X.a > 0) ^ (LATE & (X.c > 1)), rng), X.to_dict("records")
    records[8000] |= {f"extra{i}": 1.0 for i in range(150)}
    whole, split, found = Classifier("vfdt").partial_fit(records, y), Classifier("vfdt"), []
    for first, stop in pairwise([0, 1, 255, 2049, 6300, 8000, 8001, 10_050, N_ROWS]):
        split = pickle.loads(pickle.dumps(split))
        found += split.partial_fit(records[first:stop], y[first:stop]).changes
    assert found == whole.changes
    assert [event["kind"] == "sampling" for event in found] == [True, False]
