import copy
import subprocess
import sys

import numpy as np
import pytest

import tideturn
from tests.kit import Driver, messy_stream
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.state import State, pack, state_bytes, unpack, write_model_file


@pytest.fixture(scope="module")
def driver():
    return Driver(learner="vfdt", settings={"grace_period": 50}, ignore=["count"]).send(messy_stream(1, 500))


def test_what_options_leave_out_keeps_the_stored_value(driver):
    spec = Pipeline.restore(driver.pipeline.state(), {"settings": {"tau": 0.05}}).spec
    assert (spec.learner, spec.settings["grace_period"], spec.ignore) == ("vfdt", 50, {"count"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "other"}, "target"),
        ({"settings": {"grace_period": 200}}, "grace_period"),
        ({"horizon": 2}, "horizon"),
    ],
)
def test_an_explicit_conflict_is_refused(driver, options, cause):
    with pytest.raises(tideturn.ConfigError, match=cause):
        Pipeline.restore(driver.pipeline.state(), options)


def test_a_damaged_model_file_is_refused_or_reads_the_same(driver, tmp_path):
    path, rng, n_refused = tmp_path / "model", np.random.default_rng(0), 0
    write_model_file(driver.pipeline.state(), path)
    whole = path.read_bytes()
    for trial in range(400):
        damaged = bytearray(whole)
        damaged[-rng.integers(1, len(whole) if trial % 2 else 1500)] ^= rng.integers(1, 256)
        path.write_bytes(damaged if trial % 10 else whole[: rng.integers(len(whole))])
        try:
            assert pack(tideturn.load(path).__getstate__())[0] == driver.fingerprint()
        except tideturn.StateError:
            n_refused += 1
    assert n_refused > 200


def test_a_newer_format_and_a_changed_segment_are_refused(driver):
    manifest, segments = pack(driver.pipeline.state())
    with pytest.raises(tideturn.StateError, match="newer"):
        unpack(manifest.replace(b'"format_version":2', b'"format_version":99'), segments.__getitem__)
    with pytest.raises(tideturn.StateError, match="checksum"):
        unpack(manifest, lambda name: segments[name] + b" ")


def test_a_growing_array_reuses_its_earlier_segments():
    array = np.random.default_rng(0).random(1_000_000)
    before, after = (pack(State({}, {"learner": {"a": array[:n]}}))[1] for n in (990_000, 1_000_000))
    assert len(after.keys() - before.keys()) <= 3 < len(after)


def test_a_large_model_loads_in_a_new_process_in_little_more_than_its_size(tmp_path):
    rng, model = np.random.default_rng(0), tideturn.Classifier("vfdt", grace_period=20, tau=1.0)
    rows = rng.random((80_000, 60))
    model.partial_fit(rows, rng.integers(10, size=len(rows))).save(tmp_path / "model")
    size = state_bytes(model.__getstate__())
    script = (
        "import sys, tracemalloc, tideturn; tideturn.Classifier('vfdt').predict_one({}); tracemalloc.start();"
        "model = tideturn.load(sys.argv[1]); print(tracemalloc.get_traced_memory()[1], model.report()['rows'])"
    )
    peak, n_rows = map(int, subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"]).split())
    assert size > 15e6 and peak < 4 * size and n_rows == len(rows)


def test_a_copy_of_a_model_is_independent():
    model = tideturn.Classifier().partial_fit([[1.0]], ["a"])
    copy.deepcopy(model).partial_fit([[2.0]] * 5, ["b"] * 5)
    assert model.predict_proba_one({0: 2.0}) == {"a": 1.0}
