"""promtool's unit tests: for each alert, a pipeline "bad" on which it fires and one "good" on which it is silent."""

import pytest
import yaml

from tests.stack.tools import mounted, run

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
    tests = [{"interval": "1m", "input_series": inputs, "alert_rule_test": checks}]
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests}))
    run("promtool", "test", "rules", tmp_path / "test.yml")
