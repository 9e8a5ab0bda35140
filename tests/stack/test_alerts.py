"""promtool's unit tests: for each alert, a pipeline "bad" on which it fires and one "good" on which it is silent."""

import pytest
import yaml

from tests.stack.tools import DASHBOARDS, mounted, run

FOLDER = mounted("prometheus")["/etc/prometheus"]
(GROUP,) = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule for rule in GROUP["rules"] if "alert" in rule}
MINUTES = 180


def rising(step, then=None, at=120):
    """A counter, by the minute, whose step changes `at` some minute."""
    return " ".join(
        str(step * min(m, at) + (step if then is None else then) * max(0, m - at)) for m in range(MINUTES + 1)
    )


def level(value):
    return f"{value}x{MINUTES}"


# An alert, its other labels, and for each series its values in the bad and the good pipeline.
CASES = [
    (
        "WorseThanBaseline",
        {},
        {
            "scored_rows_total": (rising(100), rising(100)),
            "correct_rows_total": (rising(90, 60), rising(90, 79)),
            'baseline_correct_rows_total baseline="majority"': (rising(50), rising(50)),
            'baseline_correct_rows_total baseline="last_label"': (rising(80), rising(80)),
        },
    ),
    (
        "WorseThanBaseline",
        {},
        {
            "scored_rows_total": (rising(100), rising(100)),
            "absolute_error_total": (rising(10, 40), rising(10)),
            'baseline_absolute_error_total baseline="mean"': (rising(90), rising(90)),
            'baseline_absolute_error_total baseline="last_value"': (rising(20), rising(20)),
        },
    ),
    (
        "RareClassRecallCollapsed",
        {"class": "fraud"},
        {
            'class_rows_total class="honest"': (rising(1000), rising(1000)),
            'class_correct_rows_total class="honest"': (rising(999), rising(999)),
            'class_rows_total class="fraud"': (rising(5), rising(5)),
            'class_correct_rows_total class="fraud"': (rising(4, 1), rising(4, 3)),
        },
    ),
    (
        "ConceptChanged",
        {},
        {
            'changes_total kind="shift"': (rising(0, 1, at=179), level(3)),
            'changes_total kind="sampling"': (level(0), rising(1)),
        },
    ),
    ("LagGrowing", {}, {'lag_records stage="model"': (rising(0, 500), f"900000-1000x{MINUTES}")}),
    (
        "Rejections",
        {"reason": "invalid_json"},
        {
            "rows_total": (rising(1000), rising(1000)),
            'rejected_rows_total stage="model" reason="invalid_json"': (rising(0, 50), rising(2)),
        },
    ),
    ("LabelsStopped", {}, {"rows_total": (rising(9), rising(9, 0)), "scored_rows_total": (rising(9, 0), rising(9, 0))}),
    (
        "LabelsStopped",
        {},
        {
            "rows_total": (rising(900), rising(900)),
            "scored_rows_total": (rising(900), rising(900)),
            'join_outcomes_total outcome="joined"': (rising(9, 0), rising(9)),
        },
    ),
    (
        "LabelsNotJoining",
        {},
        {
            "early_labels_total": (rising(0, 100), rising(100)),
            'join_outcomes_total outcome="joined"': (rising(100, 2), rising(100)),
        },
    ),
    (
        "NoRecentSnapshot",
        {},
        {"checkpoint_timestamp_seconds": (level(60), level(60)), "unsaved_records": (rising(5), level(0))},
    ),
    ("PipelineDown", {}, {"healthy": ("1x150 0x29", level(1)), "rows_total": (rising(1), rising(1))}),
    ("PipelineDown", {}, {"rows_total": ("1x150 stale", rising(1))}),
    ("PipelineDown", {}, {"recovering": ("0x150 1x29", "0x177 1x2")}),
    # A partition that fails and is opened again, over and over, is seen to have recovered at some scrapes.
    ("PipelineDown", {}, {"healthy": ("1x150 0x29", level(1)), "recovering": ("0x150" + " 1 1 0" * 10, level(0))}),
    ("NoWorkers", {"pipeline": None}, {"healthy": ("1x20 stale", "1x30 stale")}),
]


def test_the_config_is_valid_and_every_alert_has_a_case():
    run("promtool", "check", "config", FOLDER / "prometheus.yml")
    assert {f"Tideturn{name}" for name, _, _ in CASES} == RULES.keys()


@pytest.mark.parametrize(("name", "labels", "series"), CASES, ids=[case[0] for case in CASES])
def test_an_alert_fires_for_the_bad_pipeline_alone(tmp_path, name, labels, series):
    rule, inputs, labels = RULES[f"Tideturn{name}"], [], {"pipeline": "bad"} | labels
    labels = {label: value for label, value in labels.items() if value}
    for words, both in series.items():
        metric, *own = words.split()
        for pipeline, values in zip(("bad", "good"), both, strict=True):
            selector = ", ".join([f'pipeline="{pipeline}"', 'partition="0"', 'instance="a"', *own])
            inputs.append({"series": f"tideturn_{metric}{{{selector}}}", "values": values})
    summary = rule["annotations"]["summary"]
    for label, value in labels.items():
        summary = summary.replace(f"{{{{ $labels.{label} }}}}", value)
    fired = {"exp_labels": labels | rule["labels"], "exp_annotations": {"summary": summary}}
    checks = [
        {"eval_time": f"{minute}m", "alertname": rule["alert"], "exp_alerts": alerts}
        for minute, alerts in ((10, []), (MINUTES, [fired]))
    ]
    run_rule_test(tmp_path, {"interval": "1m", "input_series": inputs, "alert_rule_test": checks})


def run_rule_test(folder, test):
    (folder / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yml")], "tests": [test]}))
    run("promtool", "test", "rules", folder / "test.yml")


def on_two_workers(metric, count_at, labels=""):
    """A counter by the five seconds. Its partition goes to worker b at 600 s, and back to a at 700 s."""
    spans = {"a": lambda second: not 600 <= second < 710, "b": lambda second: 610 <= second < 700}
    return [
        {
            "series": f'tideturn_{metric}{{pipeline="p", partition="0", instance="{worker}"{labels}}}',
            "values": " ".join(str(count_at(second)) if is_shown(second) else "stale" for second in range(0, 1000, 5)),
        }
        for worker, is_shown in spans.items()
    ]


def panel_query(title, **variables):
    query = next(panel for panel in DASHBOARDS["accuracy"]["panels"] if panel["title"] == title)["targets"][0]["expr"]
    for name, value in ({"pipeline": "p", "partition": ".*"} | variables).items():
        query = query.replace(f"${name}", value)
    return query


def test_rates_stay_true_while_a_partition_moves(tmp_path):
    queries = {panel_query("Rows", __rate_interval="5m"): 100, "pipeline:tideturn_rows:increase10m / 600": 100}
    checks = [
        {
            "expr": f"round({query}, 10)",
            "eval_time": time,
            "exp_samples": [{"labels": '{pipeline="p"}', "value": value}],
        }
        for query, value in queries.items()
        for time in ("11m", "13m", "15m")
    ]
    inputs = on_two_workers("rows_total", lambda second: 10**6 + 100 * second)
    run_rule_test(tmp_path, {"interval": "5s", "input_series": inputs, "promql_expr_test": checks})


@pytest.mark.parametrize("second", [400, 605, 650])
def test_one_change_is_drawn_as_one_even_during_a_move(tmp_path, second):
    bars = f"sum_over_time(({panel_query('Changes', __interval='5s')})[15m:5s])"
    check = {"expr": bars, "eval_time": "16m", "exp_samples": [{"labels": '{pipeline="p", kind="shift"}', "value": 1}]}
    inputs = on_two_workers("changes_total", lambda now: 3 + (now >= second), ', kind="shift"')
    run_rule_test(tmp_path, {"interval": "5s", "input_series": inputs, "promql_expr_test": [check]})
