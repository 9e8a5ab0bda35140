"""Derived fields, running transforms, lags, late labels and decisions."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import tideturn
from tests.kit import Driver, encoded, messy_stream, records_of
from tideturn import Classifier, Regressor
from tideturn.generators import Stream


def features_seen(records, driver=None, **options):
    """What the learner is given, by name."""
    driver, seen = driver or Driver(learner="linear", **options), []
    learn = driver.pipeline.task.process

    def spy(rows, *arguments, **keywords):
        seen.extend(dict(zip(driver.pipeline.schema.features, row, strict=True)) for row in rows.features.tolist())
        return learn(rows, *arguments, **keywords)

    driver.pipeline.task.process = spy
    driver.send(records[:1]).send(records[1:])
    del driver.pipeline.task.process
    return pd.DataFrame(seen), driver


def test_running_transforms_equal_a_recomputation():
    values = pd.Series(np.random.default_rng(0).normal(3, 5, 50))
    seen, _ = features_seen(
        [dict.fromkeys("abc", v) for v in values], features={"a": "log", "b": "zscore", "c": "range"}
    )
    so_far = values.expanding()
    assert np.allclose(seen["a"], np.sign(values) * np.log1p(values.abs()))
    assert np.allclose(seen["b"], ((values - so_far.mean()) / so_far.std(ddof=0)).fillna(0))
    assert np.allclose(seen["c"], ((values - so_far.min()) / (so_far.max() - so_far.min())).fillna(0))


def test_ordered_categories_become_ranks_and_an_unlisted_one_is_rejected():
    seen, driver = features_seen([{"size": s} for s in ("L", "S", "XL", "M")], features={"size": ["S", "M", "L"]})
    assert seen["size"].tolist() == [2, 0, 1]
    assert "'XL'" in driver.rejected[0][2]


def test_addresses_gain_prefixes():
    records = [{"net": {"src": address}} for address in ("192.0.2.7", "2001:db8:1:2::9", "-", None)]
    categories = features_seen(records, features={"net.src": "ip"})[1].pipeline.schema.categories
    assert categories["net.src:narrow"] == ["192.0.2.0/24", "2001:db8:1:2::/64"]
    assert categories["net.src:wide"] == ["192.0.0.0/8", "2001:db8::/32"]


@pytest.mark.parametrize("time", ["2024-06-30T23:30:00Z", "2024-07-01 09:30", 1719790200, "1719790200000"])
def test_the_calendar_is_in_the_stated_zone(time):
    categories = features_seen([{"at": time}], time="at", timezone="Australia/Sydney")[1].pipeline.schema.categories
    assert categories == {"at:hour": ["09h"], "at:season": ["Jun-Aug"], "at:weekday": ["Mon"]}


def test_a_data_frames_times_equal_text():
    frame = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=300, freq="h")})
    labels = frame["at"].dt.hour > 11
    from_frame, from_text = (
        Classifier("vfdt", time="at").test_then_train(f, labels) for f in (frame, frame.astype(str))
    )
    assert from_frame.tolist() == from_text.tolist() and (from_frame == labels)[100:].mean() > 0.9


def test_lags_look_back_from_the_row_that_is_predicted():
    records = [{"label": float(row)} for row in range(9)]
    assert features_seen(records, task="regression", lags=2)[0].iloc[-1].to_dict() == {"label:lag1": 7, "label:lag2": 6}
    ahead = features_seen(records, task="regression", lags=[3, 5], horizon=3)[0]
    assert ahead.iloc[-1].to_dict() == {"label:lag3": 8, "label:lag5": 6}


def test_a_forecast_is_of_the_row_a_horizon_ahead_and_is_scored_against_it():
    series = np.sin(np.arange(3000) / 5) * 10 + 50
    model = Regressor("linear", lags=3, horizon=7)
    errors = model.test_then_train([{}] * 3000, series)[:-7] - series[7:]
    assert np.abs(errors[1000:]).mean() < 0.1
    assert model.report()["mae"] == pytest.approx(np.nanmean(np.abs(errors)))
    assert model.report()["recent"]["last_value_mae"] == pytest.approx(np.abs(series[7:] - series[:-7])[-1000:].mean())


def test_regression_scores_equal_scikit_learns():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2500, 2))
    targets, model = rows @ [2, -1] + rng.normal(size=2500), Regressor("linear")
    predictions, report = model.test_then_train(rows, targets), model.report()
    assert report["mae"] == pytest.approx(metrics.mean_absolute_error(targets[1:], predictions[1:]))
    assert report["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets[1:], predictions[1:]))
    assert report["recent"]["r2"] == pytest.approx(metrics.r2_score(targets[-1000:], predictions[-1000:]))
    assert report["last_value_mae"] == pytest.approx(np.abs(np.diff(targets)).mean())
    assert report["mean_mae"] == pytest.approx(np.abs(pd.Series(targets).expanding().mean().shift() - targets).mean())
    with pytest.raises(tideturn.BadRecordError, match="target 'high'"):
        model.learn_one({0: 1}, "high")


@pytest.mark.parametrize("delay", [1, 7, 1000])
def test_a_label_delay_equals_predicting_now_and_learning_later(delay):
    records = records_of(Stream("sea").columns(3000))
    labels, model, expected = [record.pop("label") for record in records], Classifier("vfdt"), []
    for row, record in enumerate(records):
        expected.append(model.predict_one(record))
        if row >= delay:
            model.learn_one(records[row - delay], labels[row - delay])
    late = Classifier("vfdt", label_delay=delay)
    assert late.test_then_train(records, labels).tolist() == expected
    assert late.report()["accuracy"] == np.mean((np.array(expected) == labels)[delay + 1 :])


@pytest.mark.parametrize(
    "options",
    [
        {"label_delay": 37, "features": {"x": "zscore"}},
        {"task": "regression", "lags": [4, 9], "horizon": 4, "features": {"x": "range"}},
    ],
)
def test_waiting_rows_and_running_transforms_ignore_batches_queries_and_saves(options):
    records, split = messy_stream(6, 2000, options.get("task")), Driver(**options)
    for first in range(0, len(records), 61):
        split.save_and_load()
        split.pipeline.predict(split.reader.read(encoded(records[:5])))
        split.send(records[first : first + 61])
    whole = Driver(**options).send(records)
    assert (split.predictions, split.changes, split.fingerprint()) == (
        whole.predictions,
        whole.changes,
        whole.fingerprint(),
    )


def rare_stream(n_rows=60_000):
    rng = np.random.default_rng(0)
    labels = (rng.random(n_rows) < 0.01).astype(int)
    return [
        {"x": x, "label": y} for x, y in zip((rng.normal(size=n_rows) + labels).tolist(), labels.tolist(), strict=True)
    ], labels


def test_weights_and_thresholds_move_the_decision_and_leave_the_probabilities():
    records, _ = rare_stream()
    policies = [{}, {"thresholds": {"1": 0.05}}, {"class_weights": {"1.0": 19}}]
    plain, cut, weighed = (Driver(learner="linear", **policy).send(records) for policy in policies)
    chances = [message["probabilities"].get("1", 0) for message in plain.predictions]
    for driver in (cut, weighed):
        assert [message["probabilities"].get("1", 0) for message in driver.predictions] == chances
        assert [message["prediction"] == 1 for message in driver.predictions] == [p >= 0.05 for p in chances]


def test_a_model_that_never_says_yes_does_not_look_healthy():
    records, labels = rare_stream()
    driver = Driver(learner="linear", thresholds={"1": 1.0}).send(records)
    report, chances = driver.pipeline.report(), np.array([m["probabilities"].get("1", 0) for m in driver.predictions])
    assert report["accuracy"] > 0.98 and report["balanced_accuracy"] == pytest.approx(0.5, abs=0.001)
    assert "never gets the class 1 right" in driver.pipeline.warnings()[0]
    assert report["pr_auc"] == pytest.approx(metrics.average_precision_score(labels, chances), rel=0.05)
    assert report["recent"]["log_loss"] == pytest.approx(metrics.log_loss(labels[-1000:], chances[-1000:]), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "clustering", "lags": 2}, "is for classification and regression"),
        ({"task": "regression", "lags": [1], "horizon": 2}, "cannot know"),
        ({"features": {"x": "logg"}}, "logg"),
        ({"features": {"label": "log"}}, "another role"),
        ({"time": "at", "timezone": "Europe/Pariss"}, "Europe/Paris"),
    ],
)
def test_a_contradictory_spec_is_refused(options, cause):
    with pytest.raises(tideturn.ConfigError, match=cause):
        Driver(**options)
