"""The typing rule, and what is set aside."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kit import Driver, encoded
from tideturn.pipeline.input.decoding import MessageReader
from tideturn.pipeline.state import state_bytes

GOOD = {"x": 1.5, "colour": "red", "label": "a"}


def kinds(driver):
    schema = driver.pipeline.schema
    return {name: schema.categories.get(name, "numeric") for name in schema.features}


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (b'{"x": 1', "invalid_json", "JSON"),
        (b'{"colour": "\xff"}', "invalid_json", "JSON"),
        ({"cut\ud83d": 1}, "invalid_json", "surrogates"),
        (None, "not_an_object", "null"),
        (b"[1, 2]", "not_an_object", "[1, 2]"),
        (b'"text"', "not_an_object", "text"),
        ({"n": "high"}, "not_a_number", "'n' is numeric, but holds 'high'"),
        ({"x": "1,234"}, "not_a_number", "set `decimal`"),
        ({"fresh": "1,234"}, "not_a_number", "set `decimal`"),
        ({"x": float("inf")}, "out_of_range", "infinite"),
        ({"fresh": "-Infinity"}, "out_of_range", "'fresh'"),
        (b'{"x": 1e999}', "out_of_range", "'x'"),
        ({"x": 10**400}, "out_of_range", "too large"),
        ({"colour": "r" * 2**20}, "too_large", "limit"),
        ({"k" * 1001: 1}, "too_large", "name"),
        (b'{"a":' * 17 + b"1" + b"}" * 17, "too_deep", "16"),
        (b'{"a":' + b"[" * 100_000, "too_deep", "16"),
        ({"w": -1}, "bad_weight", "-1"),
        ({"w": "heavy"}, "bad_weight", "heavy"),
        ({"w": {"kg": 1}, "nested": {"a": 1}}, "bad_weight", "kg"),
        ({"w": 10**400}, "bad_weight", "from 0 up"),
        ({"a.b": 1, "a": {"b": 2}}, "duplicate_field", "a.b"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_is_set_aside_with_its_reason_and_the_next_goes_on(message, code, cause):
    options = {"numeric": ["n"], "weight": "w"}
    driver = Driver(**options).send([GOOD]).send([GOOD, message, GOOD])
    [(offset, found_code, detail)] = driver.rejected
    assert (offset, found_code) == (2, code)
    assert cause in detail
    assert [p["offset"] for p in driver.predictions] == [0, 1, 3]
    assert driver.model_fingerprint() == Driver(**options).send([GOOD] * 3).model_fingerprint()
    assert driver.pipeline.report()["rejected_by_reason"] == {code: 1}


def test_a_field_gets_a_column_for_each_type_of_value_that_it_has_held():
    rows = [
        {"n": "NA", "c": "-", "gone": None, "flag": True},
        {"n": " 2.5", "c": "FR", "gone": "?", "flag": "TRUE", "deep": {"v": [1, 2], "w": "z"}},
        {"n": "NA", "c": "NA"},
        {"n": float("nan"), "c": 7},
        {"c": "7.0"},
        {"c": "N/A"},
    ]
    driver = Driver().send(rows)
    numeric = dict.fromkeys(["n", "c (as number)", "deep.v.0", "deep.v.1"], "numeric")
    assert kinds(driver) == numeric | {"c": ["FR", "NA"], "flag": ["True"], "deep.w": ["z"]}
    assert not driver.rejected


def test_numbers_as_text_and_all_spellings_of_missing_give_the_same_model():
    plain = [{"x": x, "label": int(x > 4)} for x in [1.0, 7.5, 3.0, 9.0]] + [{"label": 1}] * 5
    spelled = [{"x": x, "label": y} for x, y in [("1", 0), ("7.5", 1), (3, 0.0), ("9e0", "1")]]
    spelled += [{"x": gap, "label": 1} for gap in (None, float("nan"), "", "NA", "-999")]
    options = {"missing_values": ["", "NA", "-999"]}
    assert Driver(**options).send(spelled).fingerprint() == Driver(**options).send(plain).fingerprint()


def test_roles_override_the_rule_and_keep_fields_out():
    options = {
        "id": "meta.key",
        "ignore": ["junk"],
        "categorical": ["zip"],
        "numeric": ["n"],
        "time": "at",
        "calendar": False,
    }
    row = {"meta": {"key": "a17", "size": 1}, "junk": {"x": [[{}]]}, "zip": 90210, "at": 5, "label": "NA"}
    driver = Driver(**options).send([row | {"n": "word"}, row, row])
    assert kinds(driver) == {"n": "numeric", "zip": ["90210"], "meta.size": "numeric"}
    assert [code for _, code, _ in driver.rejected] == ["not_a_number"]
    assert driver.predictions[1] == {
        "id": "a17",
        "partition": 0,
        "offset": 2,
        "prediction": "NA",
        "probabilities": {"NA": 1.0},
    }


@pytest.mark.parametrize("label", [1, 2.5, True, "UP", "007", 'quo"te\n', "<é>"])
def test_a_label_comes_back_as_it_was_sent(label):
    last = Driver().send([{"label": label}] * 2).predictions[-1]
    assert json.dumps(last["prediction"]) == json.dumps(label)
    assert list(last["probabilities"]) == [label if isinstance(label, str) else json.dumps(label)]


def test_a_continuous_target_and_too_many_classes_are_named():
    continuous = Driver().send([{"label": row + 0.5} for row in range(30)])
    assert {code for _, code, _ in continuous.rejected} == {"continuous_target"}
    crowded = Driver(max_classes=3).send([{"label": label} for label in "abcdab"])
    assert [(offset, code) for offset, code, _ in crowded.rejected] == [(3, "too_many_classes")]


def test_endless_strings_take_bounded_memory_and_a_late_frequent_one_gets_in():
    driver, rng = Driver(learner="vfdt"), np.random.default_rng(0)
    driver.send([{"ip": f"a{row}", "label": "ok"} for row in range(20_000)])  # Enough to fill every ring.
    before = state_bytes(driver.pipeline.state())
    driver.send([{"ip": f"b{row}", "label": "ok"} for row in range(100_000)])
    assert state_bytes(driver.pipeline.state()) < before * 1.05
    attacks = rng.random(10_000) < 0.02
    driver.send(
        [{"ip": "evil", "label": "bad"} if bad else {"ip": f"c{i}", "label": "ok"} for i, bad in enumerate(attacks)]
    )
    assert driver.send([{"ip": "evil"}]).predictions[-1]["prediction"] == "bad"


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(["NA", "1", "?"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=3,
)
records = st.dictionaries(st.sampled_from(["a", "b", "a.b", "label", "id", '"']), values, max_size=4)


@settings(max_examples=150)
@given(st.lists(records | st.binary(max_size=8), min_size=1, max_size=12))
def test_any_input_is_answered_or_rejected_alike_as_a_table_and_as_dicts(messages):
    tables, dicts = Driver(id="id"), Driver(id="id")
    for message in encoded(messages * 2):
        tables.send([message])
        dicts.reader = MessageReader(dicts.pipeline.spec)  # A new reader knows no table.
        dicts.send([message])
    settled = {message["offset"] for message in tables.predictions} | {offset for offset, _, _ in tables.rejected}
    assert settled == set(range(2 * len(messages)))
    assert (tables.predictions, tables.rejected) == (dicts.predictions, dicts.rejected)
    assert tables.fingerprint() == dicts.fingerprint()
    tables.save_and_load()
    assert tables.fingerprint() == dicts.fingerprint()
