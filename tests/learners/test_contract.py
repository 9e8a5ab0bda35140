"""What every registered learner must do, whatever its task."""

import json
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect
from numpy.lib.recfunctions import repack_fields

from tests.kit import Driver, encoded, messy_stream
from tideturn import Classifier, Clusterer, Regressor
from tideturn.learners.registry import LEARNERS, learner_type
from tideturn.pipeline.state import pack

N_ROWS = 3000
MODELS = {"classification": Classifier, "regression": Regressor, "clustering": Clusterer}
EVERY_LEARNER = [{"task": task, "learner": name} for task, names in LEARNERS.items() for name in names]

pytestmark = pytest.mark.parametrize("options", EVERY_LEARNER, ids=lambda o: f"{o['task']}-{o['learner']}")
seeds = st.integers(0, 1000)
cuts = st.lists(st.integers(1, N_ROWS - 1), max_size=12, unique=True).map(lambda c: [0, *sorted(c), N_ROWS])


def assert_same_run(one, other):
    assert one.predictions == other.predictions
    assert one.changes == other.changes
    assert one.clusters == other.clusters
    assert one.rejected == other.rejected
    assert one.fingerprint() == other.fingerprint()


@settings(max_examples=6)
@given(seed=seeds, cuts=cuts)
def test_any_split_into_batches_changes_no_bit(options, seed, cuts):
    records, split = messy_stream(seed, N_ROWS, options["task"]), Driver(**options)
    for first, end in pairwise(cuts):
        split.send(records[first:end])
    assert_same_run(split, Driver(**options).send(records))


@settings(max_examples=6)
@given(seed=seeds, cuts=cuts)
def test_saving_and_loading_at_any_row_changes_no_bit(options, seed, cuts):
    records, saved = messy_stream(seed, N_ROWS, options["task"]), Driver(**options)
    for first, end in pairwise(cuts):
        saved.save_and_load()
        saved.send(records[first:end])
    assert_same_run(saved, Driver(**options).send(records))


def test_row_by_row_with_queries_between_changes_no_bit(options):
    records, single = messy_stream(1, N_ROWS, options["task"]), Driver(**options)
    for record, query in zip(records, reversed(encoded(records)), strict=True):
        single.pipeline.predict(single.reader.read([query]))
        single.send([record])
    assert_same_run(single, Driver(**options).send(records))


def test_key_order_never_matters(options):
    records, rng = messy_stream(2, N_ROWS, options["task"]), random.Random(1)
    shuffled = [dict(rng.sample(list(r.items()), len(r))) if isinstance(r, dict) else r for r in records]
    assert_same_run(Driver(**options).send(shuffled), Driver(**options).send(records))


def test_a_rejected_record_leaves_the_model_untouched(options):
    driver = Driver(**options).send(messy_stream(3, N_ROWS, options["task"]))
    before, n_rejected = driver.model_fingerprint(), len(driver.rejected)
    driver.send([{"brand_new": 1, "colour": "mauve", "x": "1,234", "label": 77}, None, b"[1]"])
    assert len(driver.rejected) == n_rejected + 3
    assert driver.model_fingerprint() == before


def test_the_description_is_plain_json_and_changes_nothing(options):
    for records in ([], messy_stream(5, N_ROWS, options["task"])):
        driver = Driver(**options).send(records)
        before, description = driver.fingerprint(), driver.pipeline.describe()
        assert json.loads(json.dumps(description, allow_nan=False)) == description
        assert driver.fingerprint() == before
    assert description["model"]


def test_no_stored_record_has_padding(options):
    """A copy of an array has arbitrary bytes there, so equal models would be stored differently."""
    state = Driver(**options).send(messy_stream(5, N_ROWS, options["task"])).pipeline.state()
    for owned in state.arrays.values():
        assert [name for name, array in owned.items() if repack_fields(array.dtype).itemsize != array.itemsize] == []


def test_every_setting_is_described(options):
    fields = inspect.type_info(learner_type(options["task"], options["learner"]).settings_type).fields
    assert all(field.type.extra_json_schema["description"] and not field.required for field in fields)


def test_one_dict_at_a_time_in_python_changes_no_bit(options):
    """The second half has no new field or category, so that its rows take the short way."""
    records = [r for r in messy_stream(6, N_ROWS, options["task"]) if isinstance(r, dict) and r.get("x") != "oops"]
    records += [r for r in records if "token" not in r] * 3
    expected, kind = Driver(**options).send(records), MODELS[options["task"]]
    model, predictions, changes = kind(options["learner"], target="label"), [], []
    for record in records:
        predictions.append(model.predict_one(record))
        model.learn_one(record, record.get("label"))
        changes += [change["row"] for change in model.changes]
    assert predictions == [message["prediction"] for message in expected.predictions]
    assert changes == [change["row"] for change in expected.changes]
    assert pack(model.__getstate__())[0] == expected.fingerprint()
