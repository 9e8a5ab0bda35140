"""A model of format 1 that an outlier had already spoiled recovers once it is opened."""

import numpy as np
import pytest

from tests.kit import Driver, messy_stream
from tests.released.test_format_1 import FOLDER
from tideturn.learners.linear.least_squares import COEFFICIENTS
from tideturn.learners.scaling import INVERSE, MEAN, VARIANCE
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.decoding import MessageReader
from tideturn.pipeline.state import read_model_file


def opened(state):
    driver = Driver()
    driver.pipeline = Pipeline.restore(state, {})
    driver.reader = MessageReader(driver.pipeline.spec)
    return driver


def stored(name):
    state = read_model_file(FOLDER / f"{name}.model")
    for arrays in state.arrays.values():
        arrays |= {key: array.copy() for key, array in arrays.items()}
    return state


@pytest.mark.parametrize(("name", "prefix"), [("linear", ""), ("auto", "linear.")])
def test_wild_coefficients_and_scales_are_outlived(name, prefix):
    state, records = stored(f"regression-{name}"), messy_stream(2, 3000, "regression")
    learner = state.arrays["learner"]
    learner[f"{prefix}fits"][1, COEFFICIENTS, 1:] = 1e16
    learner[f"{prefix}scales"][[MEAN, INVERSE, VARIANCE], state.metadata["schema"]["features"].index("x")] = (
        1e27,
        1e-28,
        1e56,
    )
    poisoned, sound = opened(state).send(records), opened(stored(f"regression-{name}")).send(records)
    assert max(abs(message["prediction"]) for message in poisoned.predictions) < 30
    assert poisoned.pipeline.report()["recent"]["mae"] < 1.1 * sound.pipeline.report()["recent"]["mae"]


def test_swamped_error_sums_move_again():
    state = stored("regression-linear")
    tallies = state.arrays["task"]["tallies"]
    tallies["absolute_errors"], tallies["squared_errors"], tallies["mean"], tallies["squares"] = 1e30, 1e60, 1e27, 1e60
    driver = opened(state).send(messy_stream(2, 500, "regression"))
    before = driver.pipeline.task.totals()
    after = driver.send(messy_stream(3, 500, "regression")).pipeline.task.totals()
    added = [np.subtract(after[1][name], before[1][name]) / (after[0] - before[0]) for name in ("model", "mean")]
    assert all(1 < error < 8 for error in added)
