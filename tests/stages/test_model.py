import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tideturn
from tests.kit import command, encoded, model_stage, served
from tideturn.agents.processors.model import ModelProcessor
from tideturn.config import load_config
from tideturn.formats.bundles import arrow_message
from tideturn.topics import Commit

START = 1_700_000_000
LATE = {"target": "label", "id": "id", "time": "at", "calendar": False}


def late_stream(n_rows, delay, truth):
    values = np.random.default_rng(0).normal(size=n_rows)
    rows = pd.DataFrame({"id": range(n_rows), "at": START + np.arange(n_rows), "x": values})
    return rows, pd.DataFrame({"id": rows["id"], "at": rows["at"] + delay, "label": truth(rows)})


def test_a_large_answer_is_split_and_an_odd_arrow_message_is_set_aside():
    rows = [{"x": row, "label": f"class {row % 40}"} for row in range(3000)]
    never = arrow_message(pa.table({"at": pa.array([[2**63 - 1]], pa.list_(pa.timestamp("us")))}))
    predictions, rejected = served(model_stage(learner="vfdt"), [rows, never])
    assert max(map(len, predictions)) < 1e6 and sum(len(json.loads(part)) for part in predictions) == 3000
    assert [rejection.value for rejection in rejected] == [never]


def test_a_rejected_row_that_is_sent_again_is_learned(tmp_path):
    rows = [{"o": {"id": 0}, "x": 1}, {"o": {"id": 1}, "x": "oops"}, {"o": {"id": 1}, "x": 2}]
    rows.append({"o": {"id": "1"}, "label": 1})
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(encoded([row | {"at": 1e9} for row in rows])))
    options = ["--learner", "vfdt", "--id", "o.id", "--time", "at", "--set", "label_wait=1d", "--json"]
    options += ["--set", "numeric=['x']"]
    report = json.loads(command("evaluate", tmp_path / "in.jsonl", "--target", "label", *options).out)
    assert (report["rows"], report["rejected"], report["labelled"]) == (3, 1, 1)


def test_late_labels_score_what_was_said_at_the_time_and_baselines_know_no_more():
    rows, labels = late_stream(6000, 500, lambda rows: rows["id"] // 100 % 2)
    result = tideturn.backtest(rows, labels, learner="vfdt", **LATE)
    said = pd.Series([message["prediction"] for message in result.predictions])
    assert said[:501].isna().all() and said[630:].notna().all()
    assert result["accuracy"] == pytest.approx((said == labels["label"])[said.notna()].mean())
    # The label of 500 rows ago is nearly always the other one, though the label that came just before is the same.
    assert result["last_label_accuracy"] < 0.5


@pytest.mark.parametrize("placeholder", ["NA", -999, "-"])
def test_a_placeholder_in_a_rows_target_does_not_shut_out_its_label(placeholder):
    rows, labels = late_stream(300, 20, lambda rows: 2 * rows["x"])
    options = {"task": "regression", "learner": "linear", "missing_values": ["NA", "-999"]}
    result = tideturn.backtest(rows.assign(label=placeholder), labels, **options, **LATE)
    assert (result["labelled"], result["labels"]["duplicate_labels"], result["rejected"]) == (300, 0, 0)
    assert result.predictions[-1]["prediction"] == pytest.approx(labels["label"].iloc[-1])


def test_a_label_that_is_no_number_is_set_aside_and_the_next_one_joins():
    rows, labels = late_stream(300, 20, lambda rows: 2 * rows["x"])
    both = pd.concat([labels.assign(label="soon", at=labels["at"] - 1), labels]).sort_values("at", kind="stable")
    result = tideturn.backtest(rows, both, task="regression", learner="linear", **LATE)
    assert result["labelled"] == 300 and {each["code"] for each in result.rejected} == {"not_a_number"}


def test_inputs_are_watched_when_their_rows_are_predicted():
    rows, labels = late_stream(12_000, 10, lambda rows: rows["x"] > 2)
    rows.loc[8000:, "x"] = 100 * rows.loc[8000:, "x"] + 300
    options = {"learner": "vfdt", "label_wait": "3000s", "default_label": False}
    result = tideturn.backtest(rows, labels[labels["label"]], **options, **LATE)
    assert [event["row"] // 1000 for event in result.changes if event["kind"] == "sampling"] == [8]


@pytest.mark.parametrize("share", [1, 0.25])
def test_a_change_found_by_late_labels_is_dated_by_its_rows(share):
    rows, labels = late_stream(20_000, 2000, lambda rows: (rows["x"] > 0) ^ (rows["id"] >= 15_500))
    result = tideturn.backtest(rows, labels.sample(frac=share, random_state=0).sort_index(), learner="vfdt", **LATE)
    (event,) = result.changes[:1]
    assert event["began"] == pytest.approx(15_500, abs=150) and event["began"] < event["offset"] < 16_000 < event["row"]


def test_rows_that_all_lack_the_id_are_named_as_the_cause():
    rows, labels = late_stream(100, 5, lambda rows: rows["x"] > 0)
    with pytest.raises(tideturn.TideturnError, match="no row has had an id in the field 'id'"):
        tideturn.backtest(rows.rename(columns={"id": "ID2"}).to_dict("records"), labels, learner="vfdt", **LATE)


def test_a_wild_time_in_a_backtest_lets_no_label_in_early():
    rows, labels = late_stream(3000, 2500, lambda rows: rows["x"] > 0)
    rows.loc[[5, 6], "at"], rows.loc[100:300, "at"] = 4_102_444_800, START + 10**7
    said = [message["prediction"] for message in tideturn.backtest(rows, labels, learner="vfdt", **LATE).predictions]
    assert set(said[:2500]) == {None} and None not in said[2700:]


@pytest.mark.parametrize("group_by", [None, "meter"])
def test_a_horizon_with_late_labels_learns_the_target_of_the_row_that_far_ahead(group_by):
    rows, labels = late_stream(4000, 30, lambda rows: 3 * rows["x"].shift(6 if group_by else 3))
    options = {"task": "regression", "learner": "linear", "horizon": 3, "group_by": group_by, "ignore": ["meter"]}
    result = tideturn.backtest(rows.assign(meter=rows["id"] % 2), labels.dropna(), **options, **LATE)
    said = [message["prediction"] for message in result.predictions[-100:]]
    assert said == pytest.approx(3 * rows["x"][-100:], abs=0.01) and result["recent"]["mae"] < 0.01


def test_a_config_may_not_leave_out_the_entities_of_its_model(tmp_path):
    tideturn.Regressor("linear", entities=["card"]).save(model := tmp_path / "model")
    text = f'[pipelines.p]\ninput = "in"\ntarget = "y"\ntask = "regression"\nstart_from = "{model}"\n'
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(tideturn.ConfigError, match="leaves out"):
        ModelProcessor(load_config(tmp_path / "c.toml")["p"], 0, Commit(format_version=2, input="in"), None)


def test_a_late_label_fills_the_lag_of_the_very_next_row():
    rows, labels = late_stream(600, 0.5, lambda rows: rows["x"].cumsum())
    result = tideturn.backtest(rows, labels, task="regression", learner="linear", lags=1, **LATE)
    assert result.predictions[-1]["prediction"] == pytest.approx(labels["label"].iloc[-1], abs=0.01)


@pytest.mark.parametrize("n_wild", [1, 100])
def test_rows_dated_too_early_cost_no_label_in_a_backtest(n_wild):
    rows, labels = late_stream(5000, 60, lambda rows: rows["x"] > 1)
    rows.loc[4000 : 4000 + n_wild - 1, "at"] -= 3000
    options = {"learner": "vfdt", "default_label": False, "label_wait": "120s"}
    counts = tideturn.backtest(rows, labels[labels["label"]], **options, **LATE)["labels"]
    assert counts["joined"] >= labels["label"].sum() - labels["label"][4000 : 4000 + n_wild].sum()


def test_the_order_of_a_file_of_labels_makes_no_difference():
    rows, labels = late_stream(3000, np.random.default_rng(1).uniform(1, 900, 3000), lambda rows: rows["id"] // 100 % 2)
    orders = labels.sort_values("at"), labels, labels[::-1]
    results = [tideturn.backtest(rows, each, learner="linear", **LATE) for each in orders]
    assert results[0].predictions == results[1].predictions == results[2].predictions


def test_a_label_among_the_rows_may_name_its_group():
    rows, labels = late_stream(1000, 50.5, lambda rows: rows["x"] > 0)
    records = sorted(
        (r | {"g": r["id"] % 2} for t in (rows, labels) for r in t.to_dict("records")), key=lambda r: r["at"]
    )
    result = tideturn.backtest(records, learner="vfdt", group_by="g", label_wait="1h", **LATE)
    assert (len(result.predictions), result["labelled"]) == (1000, 1000) and result["accuracy"] > 0.9


def test_a_label_that_comes_with_its_row_does_not_show_in_that_rows_answer():
    rows, _ = late_stream(100, 0, lambda rows: 0)
    result = tideturn.backtest(rows.assign(label=["a"] * 99 + ["b"]), learner="linear", label_wait="1h", **LATE)
    assert result.predictions[0]["prediction"] is None and not result.predictions[-1]["probabilities"].get("b")


def test_a_labels_file_with_no_rows_is_named_as_the_cause():
    rows, labels = late_stream(50, 5, lambda rows: rows["x"] > 0)
    with pytest.raises(tideturn.TideturnError, match="the labels file has no rows"):
        tideturn.backtest(rows, labels[:0], learner="vfdt", **LATE)
