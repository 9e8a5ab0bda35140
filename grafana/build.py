"""Writes the dashboards. Run `python grafana/build.py` after changing it."""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("dashboards")
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
CHOSEN = 'pipeline=~"$pipeline", partition=~"$partition"'
CURVE = "class, threshold"


def _once(series: str) -> str:
    """A partition's series, whichever worker shows it. While the partition moves, two may."""
    return f"max without (instance) ({series})"


def _over_partitions(values: str, by: str, how: str = "sum") -> str:
    return f"{how} by (pipeline{by and ', '}{by}) ({values})"


def _series(metric: str, only: str = "") -> str:
    return f"tideturn_{metric}{{{CHOSEN}{only and ', '}{only}}}"


def rate(metric: str, by: str = "", only: str = "") -> str:
    """The workers' series are joined first. Each alone covers only a part of the window after a move."""
    return _over_partitions(f"rate({_once(_series(f'{metric}_total', only))}[$__rate_interval:5s])", by)


def per_step(metric: str, by: str = "") -> str:
    """How far a counter rose since the chart's previous point, so that each event is in one bar."""
    now, before = (
        _once(f"last_over_time({_series(f'{metric}_total')}[5m]{shift})") for shift in ("", " offset $__interval")
    )
    return _over_partitions(f"clamp_min({now} - {before}, 0)", by)


def gauge(metric: str, by: str = "", how: str = "sum") -> str:
    return _over_partitions(_once(_series(metric)), by, how)


def per_scored_row(metric: str, by: str = "") -> str:
    return f"{rate(metric, by)} / on (pipeline) group_left () ({rate('scored_rows')} > 0)"


def per_sampled_row(metric: str) -> str:
    return f"{gauge(metric)} / {gauge('sampled_rows')}"


def latency(quantile: float) -> str:
    buckets = f"rate({_series('latency_seconds_bucket')}[$__rate_interval])"
    return f"histogram_quantile({quantile}, sum by (pipeline, stage, le) ({buckets}))"


def panel(kind, width, height, title, description, unit, queries, options, defaults):
    targets = [
        {"refId": chr(65 + n), "datasource": SOURCE, "expr": query, "legendFormat": legend}
        for n, (legend, query) in enumerate(queries.items())
    ]
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": SOURCE,
        "gridPos": {"w": width, "h": height},
        "targets": targets,
        "options": options,
        "fieldConfig": {"defaults": {"unit": unit, **defaults}, "overrides": []},
    }


def tile(title, description, unit, query, steps=(("blue", None),), **defaults):
    options = {"graphMode": "area", "colorMode": "value", "reduceOptions": {"calcs": ["lastNotNull"]}}
    thresholds = {"mode": "absolute", "steps": [{"color": colour, "value": value} for colour, value in steps]}
    defaults |= {"thresholds": thresholds, "color": {"mode": "thresholds"}}
    return panel("stat", 4, 4, title, description, unit, {"{{pipeline}}": query}, options, defaults)


def chart(title, description, unit, queries, width=8, style=None, **defaults):
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    defaults["custom"] = {"lineWidth": 2, "showPoints": "never"} | (style or {})
    return panel("timeseries", width, 8, title, description, unit, queries, options, defaults)


def heat_map(title, description, queries):
    colour = {"mode": "scheme", "scheme": "Oranges", "steps": 32, "min": 0, "max": 2}
    options = {"calculate": False, "cellGap": 1, "color": colour, "rowsFrame": {"layout": "unknown"}}
    return panel("heatmap", 24, 8, title, description, "none", queries, options, {})


STEPS = {"lineInterpolation": "stepAfter"}
STACKED = {"stacking": {"mode": "normal"}, "fillOpacity": 60, "lineWidth": 1}
BARS = STACKED | {"drawStyle": "bars"}
ACCURACY, BASELINES = per_scored_row("correct_rows"), per_scored_row("baseline_correct_rows", "baseline")
BY_CHANCE = (
    f"sum by (pipeline) ({rate('class_rows', 'class')} * {rate('class_predictions', 'class')})"
    f" / ({rate('class_rows')} > 0) ^ 2"
)
KAPPA = f"({rate('class_correct_rows')} / ({rate('class_rows')} > 0) - {BY_CHANCE}) / (1 - {BY_CHANCE} > 0)"
AVERAGE_PRECISION = (
    f"sum by (pipeline, class) ({rate('threshold_band_rows', CURVE)} * {rate('threshold_correct_rows', CURVE)}"
    f" / ({rate('threshold_flagged_rows', CURVE)} > 0)) / ({rate('threshold_band_rows', 'class')} > 0)"
)
LAST_CHANGE = _series("last_change_timestamp_seconds")

SINCE_CHANGE = tile("Last change", "Time since a change event.", "s", f"time() - max by (pipeline) ({LAST_CHANGE})")
ROWS = tile("Rows", "Rows that reach the model each second.", "rowsps", rate("rows"))
LAG = tile(
    "Lag", "Input not yet taken.", "short", gauge("lag_records"), [("green", None), ("orange", 1e4), ("red", 1e6)]
)
CHANGES = chart(
    "Changes",
    "shift and drift: the error rose, abruptly or gradually. sampling: the inputs moved.",
    "short",
    {"{{kind}}": per_step("changes", "kind")},
    style=BARS,
)

ACCURACY_AND_DRIFT = {
    "Is the model healthy?": [
        tile("Accuracy", "The share of recent labelled rows predicted rightly.", "percentunit", ACCURACY),
        tile(
            "Lead over the baselines",
            "Accuracy, less that of the best rule that needs no features.",
            "percentunit",
            f"{ACCURACY} - max by (pipeline) ({BASELINES})",
            [("red", None), ("orange", -0.02), ("green", 0)],
        ),
        tile("Kappa", "Agreement beyond chance: 0 is none, 1 is perfect.", "none", KAPPA, decimals=2),
        SINCE_CHANGE,
        ROWS,
        LAG,
        chart(
            "Accuracy and baselines",
            "The baselines always answer with the commonest label, or with the last one.",
            "percentunit",
            {"model": ACCURACY, "always {{baseline}}": BASELINES},
            width=24,
            max=1,
        ),
    ],
    "What moved?": [
        heat_map(
            "Drift by field",
            "Under 1: evidence that a field's distribution is moving. Over 1: a change event named the field in "
            "the last minute, and 2 means that it came first.",
            {"{{feature}}": gauge("feature_drift_ratio", "feature", "max")},
        ),
        CHANGES,
        chart(
            "Concept",
            "With repro, the concept in force. With other learners, the shifts and drifts so far.",
            "none",
            {"partition {{partition}}": gauge("concept", "partition")},
            style=STEPS,
        ),
        chart("Kappa", "Agreement beyond chance.", "none", {"kappa": KAPPA}, max=1),
    ],
    "Classes": [
        chart(
            "Recall",
            "Of a class's rows, the share that was found.",
            "percentunit",
            {"{{class}}": f"{rate('class_correct_rows', 'class')} / ({rate('class_rows', 'class')} > 0)"},
        ),
        chart(
            "Precision",
            "Of the rows given a class, the share that had it.",
            "percentunit",
            {"{{class}}": f"{rate('class_correct_rows', 'class')} / ({rate('class_predictions', 'class')} > 0)"},
        ),
        chart(
            "Area under the precision-recall curve",
            "Average precision over 21 thresholds, for the first eight classes. It needs no decision threshold.",
            "percentunit",
            {"{{class}}": AVERAGE_PRECISION},
        ),
    ],
    "Regression": [
        chart(
            "Mean absolute error and baselines",
            "In the target's unit. The baselines always answer with the mean, or with the last value.",
            "short",
            {
                "model": per_scored_row("absolute_error"),
                "always {{baseline}}": per_scored_row("baseline_absolute_error", "baseline"),
            },
            width=16,
            min=0,
        ),
        chart("RMSE", "In the target's unit.", "short", {"model": f"sqrt({per_scored_row('squared_error')})"}, min=0),
    ],
}

CLUSTERS = {
    "Clusters": [
        tile("Clusters", "The most on any partition.", "none", gauge("clusters", how="max")),
        tile(
            "Outliers",
            "Latest rows that are far from every cluster. About 2% is usual.",
            "percentunit",
            per_sampled_row("sampled_outlier_rows"),
            [("green", None), ("orange", 0.1), ("red", 0.3)],
        ),
        tile("Noise", "Latest rows that are in no cluster.", "percentunit", per_sampled_row("sampled_noise_rows")),
        SINCE_CHANGE,
        ROWS,
        LAG,
        chart(
            "Number of clusters",
            "Each partition has its own.",
            "none",
            {"partition {{partition}}": gauge("clusters", "partition")},
            width=12,
            style=STEPS,
            min=0,
        ),
        chart(
            "Weight by cluster",
            "Clusters are ranked by weight on each partition, and the shares are averaged.",
            "percentunit",
            {
                "rank {{rank}}": f"{gauge('cluster_weight_ratio', 'rank')} / on (pipeline) group_left () "
                + gauge("clusters", how="count")
            },
            width=12,
            style=STACKED,
            max=1,
        ),
        chart(
            "Outliers and noise",
            "Shares of each partition's latest 200 rows.",
            "percentunit",
            {"outliers": per_sampled_row("sampled_outlier_rows"), "noise": per_sampled_row("sampled_noise_rows")},
        ),
        chart(
            "Distance to centre",
            "The mean over the latest rows, in scaled units.",
            "short",
            {"distance": per_sampled_row("sampled_distance")},
            min=0,
        ),
        CHANGES | {"description": "Clusters that appeared, vanished, split or merged."},
    ]
}

BY_STAGE = "{{pipeline}} {{stage}}"
OPERATIONS = {
    "Flow": [
        chart("Rows", "Rows that reach the model.", "rowsps", {"{{pipeline}}": rate("rows")}),
        chart("Lag", "Offsets that a stage has yet to take.", "short", {BY_STAGE: gauge("lag_records", "stage")}),
        chart(
            "Latency",
            "From a record's Kafka timestamp to the commit of its output.",
            "s",
            {f"{BY_STAGE} median": latency(0.5), f"{BY_STAGE} 99%": latency(0.99)},
        ),
        chart(
            "Rejected records",
            "They are kept in the pipeline's rejected topic.",
            "rowsps",
            {"{{pipeline}} {{reason}}": f"{rate('rejected_rows', 'reason')} > 0"},
        ),
        chart(
            "Health",
            "0 if a stage has stopped or is stuck on any worker.",
            "bool_on_off",
            {"{{pipeline}}": 'min by (pipeline) (tideturn_healthy{pipeline=~"$pipeline"})'},
            style=STEPS,
            min=0,
        ),
        chart(
            "Models by worker",
            "Partitions that each worker runs.",
            "none",
            {"{{instance}}": f"count by (instance) ({_series('rows_total')})"},
            style=STEPS | STACKED,
        ),
    ],
    "Late labels": [
        chart("Waiting rows", "Rows with no label yet.", "short", {"{{pipeline}}": gauge("waiting_rows")}),
        chart(
            "Age of waiting rows",
            "The mean, by the records' time.",
            "s",
            {"{{pipeline}}": f"{gauge('waiting_age_seconds')} / ({gauge('waiting_rows')} > 0)"},
        ),
        chart(
            "Outcomes",
            "Early labels that never turn into joined ones mean that the ids do not match.",
            "rowsps",
            {"{{pipeline}} {{outcome}}": rate("join_outcomes", "outcome"), "{{pipeline}} early": rate("early_labels")},
        ),
    ],
    "State": [
        chart("Model size", "As of the last checkpoint.", "bytes", {"{{pipeline}}": gauge("state_bytes")}),
        chart(
            "Snapshot age",
            "The oldest partition's. An idle partition takes no checkpoints, and needs none.",
            "s",
            {"{{pipeline}}": f"time() - {gauge('checkpoint_timestamp_seconds', how='min')}"},
        ),
        chart(
            "Recovery time",
            "The slowest partition's last recovery, replay included.",
            "s",
            {"{{pipeline}}": gauge("recovery_duration_seconds", how="max")},
        ),
        chart(
            "Worker memory",
            "Resident.",
            "bytes",
            {"{{instance}}": "process_resident_memory_bytes and on (instance) tideturn_healthy"},
            width=12,
        ),
        chart(
            "Worker CPU",
            "A worker can use about one core.",
            "percentunit",
            {"{{instance}}": "rate(process_cpu_seconds_total[$__rate_interval]) and on (instance) tideturn_healthy"},
            width=12,
        ),
    ],
}


def variable(name, query, several):
    every = {"allValue": ".*", "current": {"text": "All", "value": "$__all"}} if several else {}
    choice = {"multi": several, "includeAll": several, "refresh": 2, "sort": 3 if name == "partition" else 1}
    return {"type": "query", "name": name, "datasource": SOURCE, "query": query} | choice | every


def annotation(name, kinds, colour):
    events = _series("last_change_timestamp_seconds", f'kind=~"{kinds}"')
    return {
        "name": name,
        "datasource": SOURCE,
        "enable": True,
        "iconColor": colour,
        "expr": f"max by (pipeline, partition, kind, feature) ({events}) * 1000",
        "useValueForTime": True,
        "step": "10s",
        "titleFormat": "{{kind}} on partition {{partition}}",
        "tagKeys": "feature",
    }


def dashboard(title, listed_by, sections, annotations=(), several=False):
    panels, top = [], 0
    for heading, members in sections.items():
        place = {"x": 0, "y": top, "w": 24, "h": 1}
        panels.append({"type": "row", "title": heading, "collapsed": False, "gridPos": place, "panels": []})
        left, top = 0, top + 1
        for member in members:
            size = member["gridPos"]
            panels.append(member | {"gridPos": size | {"x": left, "y": top}})
            left, top = (0, top + size["h"]) if left + size["w"] >= 24 else (left + size["w"], top)
    variables = [
        {"type": "datasource", "name": "datasource", "query": "prometheus"},
        variable("pipeline", f"label_values(tideturn_{listed_by}, pipeline)", several),
        variable("partition", 'label_values(tideturn_rows_total{pipeline=~"$pipeline"}, partition)', True),
    ]
    return {
        "uid": f"tideturn-{title.split()[0].lower()}",
        "title": f"tideturn: {title}",
        "tags": ["tideturn"],
        "schemaVersion": 41,
        "graphTooltip": 1,
        "refresh": "5s",
        "time": {"from": "now-15m", "to": "now"},
        "links": [{"type": "dashboards", "title": "tideturn", "tags": ["tideturn"], "keepTime": True}],
        "templating": {"list": variables},
        "annotations": {"list": list(annotations)},
        "panels": [each | {"id": number} for number, each in enumerate(panels, 1)],
    }


def files() -> dict[str, str]:
    changes = [annotation("Concept changed", "shift|drift", "red"), annotation("Inputs moved", "sampling", "purple")]
    dashboards = {
        "accuracy": dashboard("accuracy and drift", "scored_rows_total", ACCURACY_AND_DRIFT, changes),
        "clusters": dashboard("clusters", "clusters", CLUSTERS, [annotation("Clusters changed", "clusters", "purple")]),
        "operations": dashboard("operations", "healthy", OPERATIONS, several=True),
    }
    return {f"{name}.json": json.dumps(content, indent=1) + "\n" for name, content in dashboards.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
