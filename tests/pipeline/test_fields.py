"""Fields of mixed types, ever-new keys and ids: nothing is lost, and no first value decides."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import tideturn
from tests.kit import Driver
from tests.pipeline.test_policy import amended, answers
from tideturn import Classifier, Clusterer
from tideturn.pipeline.features.rows import Use
from tideturn.pipeline.groups.export import pipeline_of_group
from tideturn.pipeline.state import pack, state_bytes, unpack

VALUES = np.random.default_rng(0).normal(size=3000).round(3).tolist()
MIXED = [{"x": "unknown" if n % 10 == 3 else x, "label": n % 10 == 3 or x > 0} for n, x in enumerate(VALUES[:1000])]


def recent_accuracy(records, **options):
    driver = Driver(**options).send(records)
    assert not driver.rejected
    return driver.pipeline.report()["recent"]["accuracy"]


def test_a_postcode_of_digits_first_and_letters_later_is_learned():
    codes = ["10115", "20095", "80331", "04109", "K1A0B1", "SW1A", "EC2M"]
    picks = [0, *np.random.default_rng(0).integers(len(codes), size=2000).tolist()]
    assert recent_accuracy([{"postcode": codes[k], "label": k % 2} for k in picks]) > 0.98


@pytest.mark.parametrize("learner", ["auto", "linear", "vfdt"])
def test_a_word_as_the_first_value_of_a_numeric_field_is_as_good_as_a_gap(learner):
    rows = [{"x": x, "label": x > 0.3} for x in VALUES]
    word, gap = (recent_accuracy([{"x": x, "label": True}, *rows], learner=learner) for x in ("unknown", None))
    assert word > max(0.9, gap - 0.01)


def test_ever_new_keys_shut_out_no_record_and_no_later_field_and_take_no_more_memory():
    rows = [{"x": x, "seen": {f"k{n}": 1, f"j{n}": "a"}, "label": x > 0} for n, x in enumerate(VALUES)]
    driver = Driver(learner="linear").send(rows[:1500])
    before = state_bytes(driver.pipeline.state())
    assert state_bytes(driver.send(rows[1500:]).pipeline.state()) < 1.05 * before
    assert len(driver.send([{"late": x, "label": x > 0} for x in VALUES[:20]]).pipeline.schema.features) < 132
    assert "late" in driver.pipeline.schema.features and not driver.rejected


@pytest.mark.parametrize("max_features", [2000, 1])
def test_the_presence_of_a_key_is_learned_with_a_column_or_without(max_features):
    present = np.random.default_rng(0).random((2500, 12)) < 0.3
    rows = [{f"k{k}": 1 for k in np.flatnonzero(row)} | {"a": 0.5, "label": bool(row[0])} for row in present]
    assert recent_accuracy(rows, max_features=max_features) > 0.95


def test_integer_ids_with_thousands_of_values_are_learned_as_names():
    rng = np.random.default_rng(0)
    ids, label_of = rng.integers(3000, size=24_000), rng.random(3000) < 0.5
    said = Classifier().test_then_train(pd.DataFrame({"user": ids}), label_of[ids])
    assert np.mean(said[-3000:] == label_of[ids[-3000:]]) > 0.9


@pytest.mark.parametrize("first", [[], [{"make": 7.5}]], ids=["names", "mixed"])
def test_a_name_that_looks_like_a_bad_number_is_a_name(first):
    driver = Driver(learner="linear").send([{"make": "Audi"}, *first])
    driver.send([{"make": name} for name in ("Infinity", "12e145", "1,234")])
    assert driver.pipeline.schema.categories == {"make": ["Audi", "Infinity", "12e145", "1,234"]}


def test_a_field_that_is_named_like_a_second_column_is_a_field_of_its_own():
    rows = [{"x": "a" if n % 2 else 1.5, "x (as text)": x, "label": x > 0} for n, x in enumerate(VALUES[:1500])]
    driver = Driver(learner="linear").send(rows)
    assert len(driver.pipeline.schema.features) == 3 and driver.pipeline.report()["recent"]["accuracy"] > 0.95


def awkward_rows(n_rows):
    rng, rows = np.random.default_rng(0), []
    for n, x in enumerate(VALUES[:n_rows]):
        row = {"id": n, "at": 1.7e9 + n, "shop": f"s{n % 3}", "x": "none yet" if n % 11 == 5 else x, "label": x > 0}
        row |= {"code": "A" if n % 4 == 0 else n % 7, "worth": [0, 1, 5, None][rng.integers(4)]}
        row |= {"note": f"word{rng.integers(9)} and {'good' if x > 0 else 'bad'}" * (n % 3), "prose": f"so it is {n}"}
        rows.append(row | {f"k{rng.integers(8 + n // 3)}": [1, 2.5, "v"][rng.integers(3)] for _ in range(4)})
    return rows


AWKWARD = {"learner": "boost", "text": ["note"], "weight": "worth", "id": "id", "ignore": ["at"], "max_features": 131}


@pytest.mark.parametrize(
    "options", [{}, {"label_delay": 7}, {"group_by": "shop", "label_delay": 3, "max_features": 9}], ids=str
)
def test_batching_key_order_and_saving_change_no_bit(options):
    rows = awkward_rows(500)
    whole, pieces = Driver(**AWKWARD | options).send(rows), Driver(**AWKWARD | options)
    cuts = [*range(30), 90, 91, 250, 251, 400, 500]
    for first, stop in pairwise(cuts):
        pieces.send([dict(reversed(row.items())) for row in rows[first:stop]])
        if stop in (5, 90, 400):
            pieces.save_and_load()
    assert len(whole.pipeline.schema.features) == (AWKWARD | options)["max_features"] and not whole.rejected
    assert whole.predictions == pieces.predictions
    assert whole.fingerprint() == pieces.fingerprint()


def test_with_late_labels_batching_changes_nothing_and_a_missing_label_is_no_trouble():
    rows = [row | {"label": None} for row in awkward_rows(400)]
    labels = [{"id": n, "at": 1.7e9 + n + 30, "label": x > 0} for n, x in enumerate(VALUES[:400]) if n % 9]
    options = AWKWARD | {"target": "label", "time": "at", "ignore": [], "max_features": 9, "label_wait": "60s"}
    as_dicts = tideturn.backtest(rows, labels, **options)
    as_frame = tideturn.backtest(pd.DataFrame(rows), pd.DataFrame(labels), **options)
    assert as_dicts["labelled"] == len(labels) and as_dicts.predictions == as_frame.predictions


def test_a_query_of_one_field_has_the_same_terms_alone_and_in_a_batch():
    driver = Driver(learner="boost").send([{"c": "ab"[n % 2], "label": n % 2} for n in range(50)])
    schema, use = driver.pipeline.schema, Use.QUERY
    alone = schema.encode(driver.reader.read([b'{"c": 7}']), 0, 1, use)[0].terms.tolist()
    among = schema.encode(driver.reader.read([b'{"c": 7}', b'{"c": 7, "d": 1}']), 0, 1, use)[0].terms.tolist()
    assert alone == among


@pytest.mark.parametrize(
    ("policy", "read"),
    [
        ({"numeric": ["x"]}, ["x"]),
        ({"categorical": ["x"]}, ["x"]),
        ({"text": ["x"]}, ["x"]),
        ({"ignore": ["x"]}, []),
        ({}, ["x", "x (as text)"]),
    ],
    ids=str,
)
def test_a_change_of_policy_covers_both_columns(policy, read):
    driver = amended(Driver(learner="boost").send(MIXED[:200]), **policy).send(MIXED[:200])
    driver.save_and_load()
    schema = driver.pipeline.schema
    assert list(filter(schema.is_read, schema.features)) == read
    assert len(driver.rejected) == 20 * ("numeric" in policy)


def test_a_rollback_goes_back_past_a_second_column():
    driver = Driver(learner="linear").send([row for row in MIXED if row["x"] != "unknown"])
    manifest, segments = pack(driver.pipeline.state())
    (before,) = answers(driver, [{"x": 0.1}])
    driver.send([row | {"label": not row["label"]} for row in MIXED])
    driver.pipeline.roll_back(unpack(manifest, segments.__getitem__))
    assert answers(driver, [{"x": 0.1}])[0]["probabilities"] == pytest.approx(before["probabilities"])
    assert driver.send(MIXED).pipeline.report()["recent"]["accuracy"] > 0.9


@pytest.mark.parametrize("max_full_groups", [0, 32])
def test_a_groups_model_is_exported_with_both_columns(max_full_groups):
    driver = Driver(group_by="shop", text=["note"], max_full_groups=max_full_groups)
    driver.send([row | {"shop": "s", "note": "all is well"} for row in MIXED]).pipeline.state()
    driver.pipeline = pipeline_of_group(driver.pipeline, "s")
    said = answers(amended(driver), [{"x": x, "shop": "s"} for x in (-2, 2, "unknown")])
    assert [each["prediction"] for each in said] == [False, True, True]


def test_a_clusterer_keeps_its_clusters_after_a_stray_word():
    rows = [{"x": x / 5 + 10 * (n % 2), "z": -x} for n, x in enumerate(VALUES)]
    model = Clusterer("kmeans", k=2).partial_fit(rows[:2000])
    before = model.predict(rows[:50]).tolist()
    model.partial_fit([{"x": "unknown", "z": 0}, *rows[2000:]])
    assert model.predict(rows[:50]).tolist() == before and len(set(before[::2])) == 1 and before[0] != before[1]


def test_a_stray_word_does_not_stop_a_river_model_of_numbers():
    rows = [{"x": row["x"]} for row in MIXED]
    model = Classifier("river.linear_model:LogisticRegression")
    model.partial_fit(rows, [row["label"] for row in MIXED])
    assert model.predict([{"x": -2}, {"x": 2}, {"x": "unknown"}]).tolist() == [False, True, True]
    assert [field["name"] for field in model.describe()["fields"]] == ["x", "x (as text)"]
