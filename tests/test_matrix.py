"""Features compose: the matrix through the commands, Python, and a backtest that an operator steps in on."""

import pandas as pd
import pytest

import tideturn
from tests.kit import as_published, command, encoded, json_lines
from tests.matrix import CASES, COMMANDS, ROWS_PER_PHASE, TEXT_CASES, assert_as_expected, expected_answers
from tideturn.backtesting.runner import Backtest
from tideturn.pipeline.input.records import RecordReader
from tideturn.pipeline.state import pack, unpack
from tideturn.stages.messages import Routing

each_case = pytest.mark.parametrize("case", CASES, ids=str)


def tables(case):
    return [[record for phase in case.phases() for record in phase[part]] for part in (0, 1)]


def write(records, path):
    if path.suffix == ".jsonl":
        path.write_bytes(b"\n".join(encoded(records)))
    elif path.suffix == ".csv":
        pd.DataFrame(records).to_csv(path, index=False)
    else:  # A column of Parquet has one type, so one that mixes numbers and markers is text.
        frame = pd.DataFrame(records)
        frame.astype(dict.fromkeys(frame.select_dtypes(object), str)).to_parquet(path)
    return path


def evaluated(case, suffix, tmp_path):
    rows, labels = tables(case)
    options = {key: value for key, value in case.options.items() if key != "settings"} | case.options.get(
        "settings", {}
    )
    arguments = [part for key, value in options.items() for part in ("--set", f"{key}={value}")]
    arguments += ["--labels", write(labels, tmp_path / f"labels{suffix}")] if labels else []
    finished = command("evaluate", write(rows, tmp_path / f"rows{suffix}"), *arguments, "--predictions", tmp_path / "p")
    assert finished.status == 0, finished.err
    return json_lines(tmp_path / "p")


@each_case
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_evaluate(case, suffix, tmp_path):
    assert_as_expected(case, evaluated(case, suffix, tmp_path), {})


@pytest.mark.parametrize("case", TEXT_CASES, ids=str)
def test_text_is_of_use_and_gives_the_same_answers_by_every_way_in(case, tmp_path):
    rows, labels = tables(case)
    result = tideturn.backtest(rows, labels or None, **case.options)
    for suffix in (".csv", ".jsonl", ".parquet"):
        assert evaluated(case, suffix, tmp_path) == result.predictions, suffix
    as_names = tideturn.backtest(rows, labels or None, **case.options | {"text": [], "categorical": ["note"]})
    assert result["mae"] < as_names["mae"] if case.task == "regression" else result["accuracy"] > as_names["accuracy"]


@each_case
@pytest.mark.parametrize("container", [list, pd.DataFrame])
def test_backtest_in_python(case, container):
    rows, labels = tables(case)
    result = tideturn.backtest(container(rows), container(labels) if labels else None, **case.options)
    assert_as_expected(case, result.predictions, {})
    assert result["rows"] == len(rows) and result.model.report()["rows"] == len(rows)


@pytest.mark.parametrize("case", [case for case in CASES if case.task == "regression" and not case.is_late], ids=str)
def test_the_python_classes_by_the_row_and_through_a_file(case, tmp_path):
    model, said = tideturn.Regressor(**{key: case.options[key] for key in case.options.keys() - {"task"}}), []
    for n, row in enumerate(tables(case)[0]):
        said.append(model.predict_one(row))
        model.learn_one(row, row["label"])
        if n % 250 == 0:
            model.save(tmp_path / "model")
            model = tideturn.load(tmp_path / "model")
    assert said == [answer and pytest.approx(answer) for answer in expected_answers(case, {})]


class Phases:
    def __init__(self, parts):
        self._parts = parts

    def survey(self, *_):
        return None

    def batches(self, spec, *_):
        return (RecordReader(spec).read(list(part)) for part in self._parts)


@each_case
def test_freeze_and_rollback(case):
    (rows, labels), messages = zip(*case.phases(), strict=True), []
    with Backtest(Phases(rows), case.options, Routing(labels="labels" if case.is_late else None)) as backtest:
        (pipeline,) = backtest.pipelines
        for output in backtest.run(Phases(labels) if case.is_late else None):
            if isinstance(output, list):
                continue
            messages += as_published(output.messages("id"))
            is_phase_over = not pipeline.rows % ROWS_PER_PHASE and (output.rows is None) == case.is_late
            order = COMMANDS.get(pipeline.rows // ROWS_PER_PHASE - 1) if is_phase_over else None
            if order == "keep":
                pipeline.state()
                if pipeline.groups:
                    pipeline.groups.counts.generation += 1
                manifest, segments = pack(pipeline.state())
            elif order == "rollback":
                pipeline.roll_back(unpack(manifest, segments.__getitem__))
            elif order:
                pipeline.task.set_frozen(order == "freeze")
    assert_as_expected(case, messages, COMMANDS)


@pytest.mark.parametrize(
    "options",
    [
        {"task": "clustering", "lags": 1},
        {"task": "clustering", "label_wait": "1h"},
        {"label_delay": 5, "label_wait": "1h"},
    ],
)
def test_a_pair_with_no_meaning_is_refused(options):
    with pytest.raises(tideturn.ConfigError):
        tideturn.backtest(tables(CASES[0])[0], target="label", id="id", time="at", ignore=["shop"], **options)
