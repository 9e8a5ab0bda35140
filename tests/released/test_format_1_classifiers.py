"""Classifiers stored in format 1 gain fences and a fallback, and lose nothing by it."""

import numpy as np
import pytest

from tests.kit import Driver
from tests.released.test_format_1 import FOLDER
from tideturn.learners.trees.leaves import drop_spoiled
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.decoding import MessageReader
from tideturn.pipeline.state import read_model_file


def stored(name):
    driver = Driver(learner="vfdt")
    driver.pipeline = Pipeline.restore(read_model_file(FOLDER / f"classification-{name}.model"), {})
    driver.reader = MessageReader(driver.pipeline.spec)
    return driver


def test_a_stored_tree_keeps_its_statistics_through_a_few_equal_values():
    learner = stored("vfdt").send([{"x": 0.0, "count": 0, "label": "a"}] * 10).pipeline.task.learner
    assert not drop_spoiled(learner.leaves, 0)
    assert learner.state()["numeric"][0, :, 0].sum(axis=0).min() > 100


@pytest.mark.parametrize("name", ["auto", "forest", "knn", "linear"])
def test_a_stored_model_learns_to_distrust_stale_labels(name):
    is_a = np.arange(6000) // 300 % 2 == 0
    values, labels = (3 * is_a + np.random.default_rng(0).normal(size=6000)).tolist(), np.where(is_a, "a", "b").tolist()
    driver = stored(name).send([{"x": x, "label": y} for x, y in zip(values[:3600], labels, strict=False)])
    driver.send([{"x": x} for x in values[3600:]])
    predictions = np.array([message["prediction"] for message in driver.predictions])
    assert (predictions == labels)[3600:].mean() > 0.85
