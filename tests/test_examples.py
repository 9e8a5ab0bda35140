import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from examples import generate
from tests.kit import command, json_lines

EXAMPLES = Path(generate.__file__).parent


def backtest(folder, name, example, *options, verb="evaluate"):
    arguments = [folder / f"{name}.csv", "--config", EXAMPLES / f"{example}.toml", *options, "--json"]
    finished = command(verb, *arguments)
    assert finished.status == 0, finished.err
    return json.loads(finished.out)


def test_fraud_is_found_and_probabilities_stay_calibrated_though_chargebacks_come_weeks_late(tmp_path):
    generate.write(tables := generate.fraud(), tmp_path)
    report = backtest(
        tmp_path, "payments", "fraud", "--labels", tmp_path / "chargebacks.csv", "--predictions", tmp_path / "p"
    )
    chances = np.array([message["probabilities"].get("true", 0) for message in json_lines(tmp_path / "p")])
    truth, late = np.isin(np.arange(len(chances)), tables["chargebacks"]["disputed"]), slice(80_000, None)
    assert truth.mean() == pytest.approx(0.005, rel=0.25)
    assert report["labels"]["joined"] == truth.sum()
    assert chances[late].mean() == pytest.approx(truth[late].mean(), rel=0.3)
    assert average_precision_score(truth[late], chances[late]) > 0.55


def test_an_attacker_first_seen_after_a_million_addresses_is_caught(tmp_path):
    generate.write(generate.intrusion(), tmp_path)
    report = backtest(tmp_path, "flows", "intrusion", "--pipeline", "intrusion")
    attack = next(scores for scores in report["classes"] if scores["label"] == "attack")
    assert report["rejected"] == 0 and report["state_bytes"] < 50e6
    assert attack["recall"] > 0.9 and attack["precision"] > 0.9
    clusters = backtest(tmp_path, "flows", "intrusion", "--pipeline", "traffic", verb="cluster")["clusters"]
    assert {cluster["center"]["port"] for cluster in clusters} == {"22", "53", "443"}


def test_a_model_per_meter_beats_the_same_time_last_week(tmp_path):
    generate.write(tables := generate.load(), tmp_path)
    assert backtest(tmp_path, "readings", "load", "--predictions", tmp_path / "p")["groups"] == 20
    kwh, week = tables["readings"]["kwh"], 168 * 20
    predictions = np.array([message["prediction"] for message in json_lines(tmp_path / "p")], float)
    assert np.abs(predictions - kwh)[4 * week :].mean() < np.abs(kwh[week:] - kwh[:-week])[3 * week :].mean()
