"""Numbers, missing markers and labels as people write them."""

import datetime
import decimal
import math
import uuid

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kit import Driver
from tideturn import BadRecordError, Classifier, Regressor
from tideturn.pipeline.input.spellings import plain_text, spelled_number

SPELLED = {
    "$1,234.50": 1234.5,
    "-$1,234": -1234,
    "$-5": -5,
    "($1,234.50)": -1234.5,
    "$(12.00)": -12,
    "12.5%": 0.125,
    "12,5 %": 0.125,
    "1.234,50 €": 1234.5,
    "R$ 1.234,50": 1234.5,
    "1\u202f234,5": 1234.5,
    "CHF 1'234.50": 1234.5,
    "₹12,34,567": 1_234_567,
    "1,234,567": 1_234_567,
    "\N{MINUS SIGN}0.5": -0.5,
    "0.736-": -0.736,
    "0,125": 0.125,
    "1.234": 1.234,
    **dict.fromkeys(["1,234", "€1.234", "1,2,3", "10.0.0.1", "555-1234", "(1", "--5", "-5-", "$", "1_0", "5 kg"]),
}


@pytest.mark.parametrize(("text", "number"), SPELLED.items())
def test_an_amount_is_the_number_that_it_spells(text, number):
    assert spelled_number(plain_text(text)) == number


@settings(max_examples=200)
@given(
    st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'."]), st.sampled_from(["{}", "${}", "{} €"])
)
def test_any_grouping_of_cents_is_read_with_no_hint(cents, marks, form):
    text = form.format(f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks)))
    assert spelled_number(text) == cents / 100


@pytest.mark.parametrize(("mark", "number"), [(".", 1234), (",", 1.234)])
def test_the_decimal_key_settles_a_number_in_doubt(mark, number):
    spelled, plain = (Driver(decimal=mark).send([{"x": x, "label": 1}] * 9) for x in ("1,234", number))
    assert spelled.fingerprint() == plain.fingerprint()


GAPS = [
    *(
        "\\N",
        "NULL",
        "#N/A",
        "#DIV/0!",
        "#VALUE!",
        "None",
        "nan",
        "<NA>",
        "NaT",
        "(null)",
        "n.a.",
        "na",
        ".",
        "--",
        "—",
    ),
    *(None, math.nan, pd.NA, pd.NaT, np.datetime64("NaT"), np.ma.masked, decimal.Decimal("NaN")),
]


@pytest.mark.parametrize("gap", GAPS, ids=repr)
def test_every_spelling_of_a_gap_is_missing_first_or_later_and_in_a_numeric_target(gap):
    def learned(gap):
        model = Regressor("linear")
        for x, y in [(gap, 1.0), (2.0, gap), (3.0, 4.0), (gap, 5.0)]:
            model.learn_one({"x": x}, y)
        return model.describe()

    assert learned(gap) == learned(None)


def test_a_word_for_a_gap_is_still_a_class_or_a_category():
    driver = Driver().send([{"fault": name, "label": name} for name in ("leak", "None", "NA", "#N/A")])
    assert driver.pipeline.schema.classes == driver.pipeline.schema.categories["fault"] == ["leak", "None", "NA"]


def test_booleans_and_their_numbers_are_the_same_two_values():
    values = [True, False, "true", "FALSE", 1, 0, "1", 0.0]
    driver = Driver(thresholds={"1": 0.01}).send(
        [{"flag": v, "n": 0.5 if v is True else v, "label": v} for v in values]
    )
    schema = driver.pipeline.schema
    assert (schema.classes, schema.categories, driver.rejected) == ([True, False], {"flag": ["True", "False"]}, [])
    assert driver.send([{"flag": 0}]).predictions[-1]["prediction"] is True


@pytest.mark.parametrize("form", [list, np.array, lambda v: list(map(str, v)), lambda v: pd.Series(v, dtype="Int64")])
def test_whole_numbers_too_long_for_a_float_stay_apart(form):
    values = form([2**53 + step for step in range(4)] * 50)
    model = Classifier("linear", categorical=["id"]).partial_fit(pd.DataFrame({"id": values}), values)
    assert [int(label) - 2**53 for label in model.predict(pd.DataFrame({"id": values[:4]}))] == [0, 1, 2, 3]


def test_they_stay_apart_in_messages_and_are_still_quantities():
    records = [{"id": 2**60 + row % 2, "size": 2**60 + row, "label": 2**53 + row % 2} for row in range(40)]
    driver = Driver(categorical=["id"]).send([{"id": 1, "size": 1}]).send(records[:20]).send(records[20:])
    assert driver.pipeline.schema.classes == [2**53, 2**53 + 1]
    assert driver.pipeline.schema.categories == {"id": ["1", str(2**60), str(2**60 + 1)]}


def test_python_values_equal_what_a_producer_would_send():
    key = uuid.UUID(int=7)
    rich = {"d": datetime.timedelta(minutes=2), "n": np.timedelta64(3, "ms"), "b": b"north", "u": key, "r": b"\xff"}
    plain = {"d": 120, "n": 0.003, "b": "north", "u": str(key), "r": "0xff"}
    one, other = (Classifier("linear").partial_fit([row] * 3, [0, 1, 0]).describe() for row in (rich, plain))
    assert one == other


@pytest.mark.parametrize(
    ("task", "label", "code"),
    [
        ("classification", {"a": 1}, "unsupported_value"),
        ("classification", math.inf, "out_of_range"),
        ("classification", "x" * 1001, "too_large"),
        ("classification", 3, "too_many_classes"),
        ("regression", "high", "not_a_number"),
        ("regression", [1], "unsupported_value"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refused_label_is_set_aside_and_its_row_is_still_predicted(task, label, code):
    rows = [{"x": row % 2, "label": row % 2} for row in range(50)]
    refused, unlabelled = (
        Driver(task=task, learner="linear", max_classes=2).send([*rows, {"x": 1, "new": "a"} | extra, *rows])
        for extra in ({"label": label}, {})
    )
    assert [(offset, found) for offset, found, _ in refused.rejected] == [(50, code)]
    assert refused.predictions == unlabelled.predictions


@pytest.mark.parametrize("junk", [[f"junk{n}" for n in range(256)], [n + 0.25 for n in range(20)] * 2])
def test_stale_classes_give_way_to_real_ones(junk):
    x = np.random.default_rng(0).normal(size=3000)
    real = [{"x": value, "label": 0.5 + (value > 0)} for value in x.tolist()]
    driver = Driver(learner="linear").send([{"x": 0.0, "label": label} for label in junk]).send(real)
    report = driver.pipeline.report()
    assert len(driver.predictions) == len(junk) + len(real)
    assert report["rejected"] == 0 if len(junk) == 256 else report["rejected"] < 520
    assert report["recent"]["accuracy"] > 0.9
    rows = {scores["label"]: scores["rows"] for scores in report["classes"]}
    assert rows[0.5] + rows[1.5] == len(real) - report["rejected"]


def test_a_rare_class_keeps_its_place_among_junk():
    labels = [
        "fraud" if row % 500 == 0 else f"junk{row}" if row > 2000 and row % 50 == 1 else "ok" for row in range(9000)
    ]
    driver = Driver(learner="vfdt", max_classes=2).send([{"label": label} for label in labels])
    assert driver.pipeline.schema.classes == ["fraud", "ok"] and not driver.pipeline.schema.n_replaced_classes


def test_in_python_too_a_refused_label_gets_in_once_the_others_are_stale():
    model, n_refused = Classifier("vfdt", max_classes=2).partial_fit([{}, {}], ["a", "b"]), 0
    for _ in range(300):
        try:
            model.learn_one({}, "c")
        except BadRecordError:
            n_refused += 1
    assert model.predict_one({}) == "c" and 200 < n_refused < 256


def test_rows_answered_before_any_label_had_come_are_scored_for_no_one():
    labels = np.arange(5000) % 100 == 99
    report = Classifier("vfdt", label_delay=2000).partial_fit([{}] * 5000, labels).report()
    assert (report["labelled"], report["scored"]) == (5000, 2999)
    assert report["accuracy"] == report["majority_accuracy"] == 1 - labels[2001:].mean()
