"""`entities`: the values against pandas, and what must not move them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import tideturn
from examples import generate
from tests.history import history_columns
from tests.kit import Driver, encoded, messy_stream
from tests.pipeline.test_features import features_seen
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.groups.export import pipeline_of_group
from tideturn.pipeline.input.decoding import MessageReader

CARDS = {"entities": ["card"], "time": "at", "calendar": False}


def payments(n_rows=1500):
    """With bursts, equal times, and gaps in every field."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "at": 1.7e9 + (rng.exponential(900, n_rows) * (rng.random(n_rows) < 0.6)).cumsum().round(),
            "card": np.char.add("c", rng.integers(12, size=n_rows).astype(str)),
            "shop": rng.integers(20, size=n_rows),
            "channel": rng.choice(["web", "till", "phone"], n_rows, p=[0.6, 0.39, 0.01]),
            "amount": rng.lognormal(3, 1, n_rows) * rng.choice([1, -1], n_rows, p=[0.95, 0.05]),
        }
    )
    gaps = (rng.random(frame.shape) < 0.03) & (frame.index > 0)[:, None]
    return frame.mask(gaps).assign(label=rng.integers(2, size=n_rows))


def records_in(frame):
    return [{name: value for name, value in row.items() if value == value} for row in frame.to_dict("records")]


def assert_has(seen, expected):
    pd.testing.assert_frame_equal(seen[expected.columns], expected.astype(float), rtol=1e-7, atol=1e-9)


def test_the_columns_equal_those_built_in_pandas():
    frame, options = payments(), CARDS | {"entities": ["card", "shop"], "features": {"amount": "zscore"}}
    seen, _ = features_seen(records_in(frame), max_categories=4, **options)
    cards = history_columns(frame, "card", ["amount"], ["channel", "shop"])
    shops = history_columns(frame, "shop", ["amount"], ["card", "channel"])
    assert_has(seen, cards.join(shops))
    assert set(seen) == {*cards, *shops, "amount", "card", "channel", "shop"}


def test_a_row_that_comes_late_sees_only_what_was_before_it_in_time():
    frame = payments()
    frame["at"] -= np.random.default_rng(1).integers(20_000, size=len(frame))
    seen, _ = features_seen(records_in(frame), windows=["6h", "90s"], **CARDS)
    assert_has(seen, history_columns(frame, "card", ["amount"], ["channel"], ["90s", "6h"]))


def test_with_no_time_field_the_windows_count_rows():
    frame = payments(500).drop(columns="at")
    seen, _ = features_seen(records_in(frame), entities=["card"])
    assert_has(seen, history_columns(frame, "card", ["amount"], ["shop"], [10, 100, 1000], time=None))


def test_an_entity_may_be_nested_ignored_and_spelled_in_any_way():
    ids = [7, "7", 7.0, " 7 ", None, "null", [7], 8]
    seen, _ = features_seen([{"who": {"id": each}, "x": 1.5} for each in ids], entities=["who.id"], ignore=["who"])
    np.testing.assert_allclose(np.expm1(seen["who.id:log_events"]), [0, 1, 2, 3, np.nan, np.nan, np.nan, 0])


def test_an_entity_that_no_row_has_is_reported():
    driver = Driver(learner="linear", entities=["crad", "card"]).send(records_in(payments(100)))
    assert ["'crad'" in warning for warning in driver.pipeline.transforms.warnings()] == [True]
    model = tideturn.Regressor("linear", entities=["card"], ignore=["card"])
    model.partial_fit(pd.DataFrame({"card": ["a", "b"], "x": [1.0, 2.0]}), [1, 2])
    with pytest.raises(tideturn.DataError, match="missing: 'card'"):
        model.predict(pd.DataFrame({"x": [1.0]}))


def test_a_rejected_row_leaves_no_trace():
    records = records_in(payments(300))
    bad = [records[0] | {"amount": "lots"}, records[0] | {"at": "some day"}]
    clean, _ = features_seen(records, numeric=["amount"], **CARDS)
    seen, driver = features_seen([*records[:100], *bad, *records[100:]], numeric=["amount"], **CARDS)
    assert len(driver.rejected) == 2 and seen.equals(clean)


def test_groups_share_an_entitys_history_and_a_group_can_be_exported():
    frame = payments().fillna({"channel": "web"})
    seen, driver = features_seen(records_in(frame), group_by="channel", **CARDS)
    assert_has(seen, history_columns(frame, "card", ["amount"], ["channel"]))
    own = pipeline_of_group(driver.pipeline, "till")
    assert len(own.process(MessageReader(own.spec).read(encoded(records_in(frame[-5:])))).answered_rows) == 5


@pytest.mark.parametrize(
    "options",
    [
        {"time": "at", "max_entities": 50, "label_delay": 20},
        {"task": "regression", "group_by": "colour", "lags": 2},
        {"task": "clustering", "learner": "kmeans", "time": "at"},
    ],
)
def test_batches_queries_and_saves_change_no_bit(options):
    options, records = {"learner": "linear", "entities": ["token", "count"]} | options, messy_stream(6, 1500)
    records = [r | {"at": 1.7e9 + 60 * n, "label": n % 3} if type(r) is dict else r for n, r in enumerate(records)]
    split, whole = Driver(**options), Driver(**options).send(records)
    for first in range(0, len(records), 61):
        split.save_and_load()
        split.pipeline.predict(split.reader.read(encoded(records[-5:])))
        split.send(records[first : first + 61])
    assert (split.predictions, split.fingerprint()) == (whole.predictions, whole.fingerprint())
    assert any("raise max_entities" in each for each in whole.pipeline.warnings()) == ("max_entities" in options)


def test_a_wide_row_gets_a_bounded_number_of_columns_and_named_fields_come_first():
    row = {"card": "c", **{f"n{i}": i + 0.5 for i in range(50)}, **{f"t{i}": "a" for i in range(50)}}
    seen, _ = features_seen([row] * 3, entities=["card"], numeric=["n49"], categorical=["t49"])
    assert seen.shape[1] == len(row) + 53 and {"card:n49:vs_usual", "card:t49:is_new"} <= set(seen)


def test_entities_and_windows_can_change_while_the_model_is_kept():
    frame, driver = payments(900), Driver(learner="linear", time="at", calendar=False)
    records = records_in(frame)
    for first, options in ((0, {}), (300, {"entities": ["card"]}), (600, {"windows": ["2h"]})):
        driver.pipeline = Pipeline.restore(driver.pipeline.state(), options)
        driver.save_and_load()
        driver.send(records[first : first + 299 + (first < 600)])
    seen, _ = features_seen(records[899:], driver=driver)
    assert_has(seen.set_axis([899]), history_columns(frame[300:], "card", ["amount"], ["shop"], ["2h"])[-1:])
    assert seen["card:log_count_1h"].isna().all() and driver.pipeline.rows == 900


def test_the_python_classes_agree_by_row_by_table_and_with_a_backtest():
    frame, options = payments(400), CARDS | {"learner": "linear"}
    fields, model, said = frame.drop(columns="label"), tideturn.Regressor(**options), []
    for row, label in zip(records_in(fields), frame["label"], strict=True):
        said.append(model.predict_one(row))
        model.learn_one(row, label)
    assert tideturn.Regressor(**options).test_then_train(fields, frame["label"])[1:].tolist() == said[1:]
    result = tideturn.backtest(frame, task="regression", target="label", **options)
    assert [message["prediction"] for message in result.predictions] == said
    assert result.model.predict(fields[-1:]).tolist() == model.predict(fields[-1:]).tolist()


@pytest.mark.parametrize("learner", ["linear", "auto"])
def test_entities_find_fraud_as_well_as_columns_built_by_hand(learner):
    columns, is_fraud = generate.payments(60_000, n_cards=600, n_days=120)
    raw = pd.DataFrame(columns).drop(columns="payment").assign(fraud=is_fraud)
    cards, times = raw.groupby("card"), raw.set_index(pd.to_datetime(raw["at"], unit="s"))
    by_hand = raw.assign(
        since_last=np.log1p(cards["at"].diff()),
        against_usual=np.log(raw["amount"] / cards["amount"].transform(lambda own: own.expanding().median().shift())),
        **{
            window: np.log1p(times.groupby("card")["at"].transform(lambda own, w=window: own.rolling(w).count()).values)
            for window in ("1h", "1D")
        },
    )

    def pr_auc(frame, **options):
        options["label_delay"] = 100  # Otherwise the label of a thief's first payment would give away the next.
        said = tideturn.backtest(frame, target="fraud", time="at", learner=learner, **options).predictions
        return average_precision_score(is_fraud[6000:], [each["probabilities"].get("true", 0) for each in said[6000:]])

    scores = pr_auc(raw, entities=["card"]), pr_auc(by_hand), pr_auc(raw)
    assert scores[0] >= scores[1] > 5 * scores[2], scores


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"windows": ["1h"], "time": "at"}, "needs `entities`"),
        ({"max_entities": 5}, "needs `entities`"),
        ({"entities": ["card"], "windows": ["1h"]}, "needs a `time` field"),
        (CARDS | {"windows": ["an hour"]}, "not a duration"),
        (CARDS | {"windows": ["0s"]}, "longer than zero"),
        ({"entities": ["label"]}, "is the target"),
        ({"entities": ["card", "card"]}, "twice"),
    ],
)
def test_a_contradictory_spec_is_refused(options, cause):
    with pytest.raises(tideturn.ConfigError, match=cause):
        Driver(**options)
