"""Lags and horizons that are durations, on series with gaps."""

import json

import numpy as np
import pandas as pd
import pytest

import tideturn
from tests.history import value_at
from tests.kit import Driver, command, encoded
from tests.pipeline.test_features import features_seen
from tideturn.pipeline.features import dated_series
from tideturn.pipeline.pace import finished
from tideturn.pipeline.pending import tickets_for

HOUR, DAY = 3600, 86_400
SERIES = {"task": "regression", "time": "at", "calendar": False, "ignore": ["meter"]}
each_scope = pytest.mark.parametrize("key", [None, "meter"])


def readings(key, n_hours=700, jitter=0):
    """Hourly, with a fifth of the hours and one whole day missing. The label is three times `x` of a day before."""
    rng, n_meters = np.random.default_rng(0), 3 if key else 1
    hours = np.arange(n_hours).repeat(n_meters)
    frame = pd.DataFrame({"at": 1_700_000_000 + HOUR * hours, "meter": np.arange(len(hours)) % n_meters})
    frame["x"] = rng.normal(size=len(frame))
    frame["label"] = (3 * frame["x"].shift(24 * n_meters)).fillna(0)
    frame["at"] += rng.integers(jitter + 1, size=len(frame))
    return frame[(rng.random(len(frame)) < 0.8) & (hours // 24 != 12)].reset_index(drop=True)


@each_scope
@pytest.mark.parametrize("jitter", [0, 300])
@pytest.mark.parametrize("horizon", [0, "24h"])
def test_lags_equal_a_lookup_by_time_in_pandas(key, jitter, horizon):
    frame, lags = readings(key, jitter=jitter), {"1d": DAY, "25h": 25 * HOUR, "7d": 7 * DAY}
    seen, _ = features_seen(frame.to_dict("records"), lags=list(lags), horizon=horizon, group_by=key, **SERIES)
    for name, seconds in lags.items():
        expected = value_at(frame, "label", seconds - DAY * bool(horizon), key, jitter)
        assert expected.notna().mean() > 0.5
        # The first rows of a series do not yet show how far apart its rows usually are.
        np.testing.assert_array_equal(seen[f"label:lag{name}"][20:], expected[20:])


def test_lags_by_rows_and_by_time_go_together_and_may_be_classes():
    frame = readings(None).assign(label=lambda rows: np.where(rows["x"] > 0, "up", "down"))
    seen, driver = features_seen(frame.to_dict("records"), lags=[1, "1d"], **SERIES | {"task": "classification"})
    names = dict(enumerate(driver.pipeline.schema.classes, 1))
    assert seen["label:lag1d"].map(names).fillna("").tolist() == value_at(frame, "label", DAY).fillna("").tolist()
    assert seen["label:lag1"].map(names)[1:].tolist() == frame["label"][:-1].tolist()


def test_a_label_delay_hides_the_lags_that_would_not_be_known():
    frame = readings(None)
    seen, _ = features_seen(frame.to_dict("records"), lags=["6h"], label_delay=4, **SERIES)
    is_known = frame.index - value_at(frame.assign(row=frame.index), "row", 6 * HOUR) > 4
    np.testing.assert_array_equal(seen["label:lag6h"], value_at(frame, "label", 6 * HOUR).where(is_known))


@each_scope
@pytest.mark.parametrize("is_late", [False, True])
def test_a_forecast_is_learned_and_scored_against_the_row_that_much_later(key, is_late):
    frame, options = readings(key), SERIES | {"target": "label", "horizon": "24h", "group_by": key, "learner": "linear"}
    if is_late:
        frame["id"] = frame.index
        labels = frame[["id", "at", "label"]].assign(at=frame["at"] + 3 * DAY)
        result = tideturn.backtest(frame.drop(columns="label"), labels, id="id", **options)
    else:
        result = tideturn.backtest(frame, **options)
    said = pd.Series([message["prediction"] for message in result.predictions], dtype=float)
    truths = value_at(frame, "label", -DAY, key)
    assert said[-100:].tolist() == pytest.approx(3 * frame["x"][-100:], abs=0.05)
    assert result["labelled"] == truths.notna().sum()
    assert result["mae"] == pytest.approx((said - truths).abs().mean())


@each_scope
def test_a_late_label_is_a_lag_from_when_it_comes(key):
    frame = readings(key)
    driver = Driver(learner="linear", lags=["2h", "3d"], group_by=key, late_labels=True, id="id", **SERIES)
    parts, is_known, positions = [], [], frame.groupby("meter").cumcount()
    for _, day in frame.groupby(frame["at"] // DAY):
        parts.append(features_seen(day.drop(columns="label").to_dict("records"), driver=driver)[0])
        is_known += (day["at"] - 2 * HOUR < day["at"].min()).tolist()
        tickets = tickets_for(positions[day.index].to_numpy(), key and day[key].astype(str).tolist())
        finished(driver.pipeline.learn_pending(tickets, driver.reader.read(encoded(day[["label"]].to_dict("records")))))
    seen = pd.concat(parts, ignore_index=True)
    np.testing.assert_array_equal(seen["label:lag3d"], value_at(frame, "label", 3 * DAY, key))
    np.testing.assert_array_equal(seen["label:lag2h"], value_at(frame, "label", 2 * HOUR, key).where(is_known))


def disordered(frame):
    """With some rows a few places late, and some dated wildly or not at all."""
    rng = np.random.default_rng(1)
    frame = frame.iloc[np.argsort(frame.index + rng.uniform(0, 5, len(frame)))].reset_index(drop=True)
    wild = rng.choice([-1, 1, np.nan], len(frame)) * rng.uniform(1e8, 5e8, len(frame))
    is_wild = (rng.random(len(frame)) < 0.03) & (frame.index > 30)
    return frame.assign(at=frame["at"] + np.where(is_wild, wild, 0)), is_wild


def test_late_and_wild_times_cost_no_other_row_its_lag():
    frame, is_wild = disordered(readings(None))
    seen, _ = features_seen(json.loads(frame.to_json(orient="records")), lags=["2d"], **SERIES)
    np.testing.assert_allclose(seen["label:lag2d"][~is_wild], value_at(frame[~is_wild], "label", 2 * DAY))


@each_scope
def test_batches_queries_and_saves_change_no_bit(key):
    records = json.loads(disordered(readings(key, jitter=900))[0].to_json(orient="records"))
    options = SERIES | {"learner": "linear", "lags": ["1d", "2d"], "horizon": "3h", "group_by": key}
    split, whole = Driver(**options), Driver(**options).send(records)
    for first in range(0, len(records), 61):
        split.save_and_load()
        split.pipeline.predict(split.reader.read(encoded(records[:5])))
        split.send(records[first : first + 61])
    assert (split.predictions, split.fingerprint()) == (whole.predictions, whole.fingerprint())


def test_forecasts_that_no_row_ever_answers_do_not_pile_up():
    driver, sizes = Driver(learner="linear", horizon="90m", **SERIES), []
    for first in (0, 1000, 2000):
        driver.send([{"at": 1.7e9 + DAY * n if n % 9 else None, "label": 1} for n in range(first, first + 1000)])
        sizes.append((len(list(driver.pipeline.store.items())), len(driver.pipeline.transforms.dated_series)))
    assert driver.pipeline.task.labelled == 0 and sizes[2] == sizes[0] and sizes[0][0] < 40


def test_a_dense_series_is_thinned_and_keeps_its_lags():
    seconds = np.arange(0, 5000, 0.025)
    model = tideturn.Regressor("linear", time="at", calendar=False, lags=["1h"])
    model.partial_fit(pd.DataFrame({"at": 1.7e9 + seconds}), seconds)
    assert len(model._pipeline.transforms.dated_series) < 24 * (dated_series.MAX_ENTRIES + 100)
    assert model.report()["recent"]["mae"] < 0.1


@pytest.mark.parametrize(("given", "n_labelled"), [("24h", None), ("24", -24)])
def test_the_command_line_tells_rows_from_a_duration(given, n_labelled, tmp_path):
    (frame := readings(None)).to_csv(tmp_path / "rows.csv", index=False)
    options = "--task", "regression", "--learner", "linear", "--target", "label", "--time", "at", "--set", "lags=2"
    report = json.loads(command("evaluate", tmp_path / "rows.csv", *options, "--horizon", given, "--json").out)
    assert report["labelled"] == (len(frame) + n_labelled if n_labelled else value_at(frame, "x", DAY).notna().sum())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lags": ["1d"], "time": None}, "needs a `time` field"),
        ({"horizon": "soon"}, "not a duration"),
        ({"lags": ["0h"]}, "longer than zero"),
        ({"lags": ["1h"], "horizon": "2h"}, "cannot know"),
        ({"lags": [30], "horizon": "2h"}, "both"),
        ({"lags": ["1d"], "horizon": 2}, "both"),
        ({"label_delay": 3, "horizon": "2h"}, "label_delay"),
    ],
)
def test_a_contradictory_spec_is_refused(options, cause):
    with pytest.raises(tideturn.ConfigError, match=cause):
        Driver(**SERIES | options)
