"""Models stored in format 1 must open in every later release. Never rewrite these files: migrate them on loading.

`python -m tests.released.test_format_1` adds a file for each released learner that has none.
"""

import json
from pathlib import Path

import pytest

import tideturn
from tests.kit import Driver, encoded, messy_stream
from tests.released import RELEASED_LEARNERS
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.decoding import MessageReader
from tideturn.pipeline.messages import encode_lines, prediction_messages
from tideturn.pipeline.state import read_model_file, write_model_file

FOLDER = Path(__file__).with_name("format-1")
QUERIES = [{"x": x, "colour": colour, "count": 2} for x in (-1.5, 1.5) for colour in ("c0", "c1")]
N_ROWS = 300


def answers(pipeline):
    batch = MessageReader(pipeline.spec).read(encoded(QUERIES))
    lines = encode_lines(prediction_messages(pipeline.predict(batch), None, 0, range(len(QUERIES))))
    return [json.loads(line)["prediction"] for line in lines.splitlines()]


@pytest.mark.parametrize("name", [f"{task}-{name}" for task in RELEASED_LEARNERS for name in RELEASED_LEARNERS[task]])
def test_a_stored_model_answers_as_it_did_and_goes_on_learning(name):
    driver = Driver(learner="vfdt")
    driver.pipeline = Pipeline.restore(read_model_file(FOLDER / f"{name}.model"), {})
    driver.reader = MessageReader(driver.pipeline.spec)
    stored = json.loads((FOLDER / "answers.json").read_text())[name]
    assert answers(driver.pipeline) == (pytest.approx(stored, rel=1e-4) if name.startswith("regression") else stored)
    driver.send(messy_stream(2, N_ROWS, driver.pipeline.spec.task))
    assert driver.pipeline.report()["rows"] == 2 * N_ROWS


def test_values_that_are_now_read_otherwise_keep_what_was_learned_of_them():
    model, labels = tideturn.load(FOLDER / "respelled.model"), [True, False, "None", 2**60 + 1]
    rows = [{"plan": plan} for plan in ("$5", "10%", "none", "x" * 150)]
    before = model.describe()
    assert model.predict(rows).tolist() == labels
    after = model.partial_fit([row | {"flag": n % 2} for n, row in enumerate(rows)], labels).describe()
    assert after["fields"] == before["fields"] and [each["rows"] for each in after["classes"]] == [101] * 4


if __name__ == "__main__":
    listing = FOLDER / "answers.json"
    stored = json.loads(listing.read_text()) if listing.exists() else {}
    for task, names in RELEASED_LEARNERS.items():
        for name in (name for name in names if f"{task}-{name}" not in stored):
            options = {"settings": {"warm_up": 100}} if task == "clustering" else {}
            driver = Driver(task=task, learner=name, ignore=["token", "nested"], **options)
            pipeline = driver.send(messy_stream(1, N_ROWS, task)).pipeline
            write_model_file(pipeline.state(), FOLDER / f"{task}-{name}.model")
            stored[f"{task}-{name}"] = answers(pipeline)
    listing.write_text(json.dumps(stored, indent=1) + "\n")
