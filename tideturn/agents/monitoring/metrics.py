"""Every metric's name, type and meaning. A scrape lists only the partitions that this worker runs now."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tideturn.agents.monitoring.status import LATENCY_BOUNDS, PartitionStatus, StageStatus
from tideturn.errors import REJECTION_CODES
from tideturn.pipeline.tasks.base import Reading, Sample, Task
from tideturn.pipeline.tasks.registry import task_type
from tideturn.topics import Progress

_Counter, _Gauge = CounterMetricFamily, GaugeMetricFamily
_CURVE = ("class", "threshold")

# Each also has the labels `pipeline` and `partition`, and its name begins with "tideturn_".
METRICS: dict[str, tuple[Any, tuple[str, ...], str]] = {
    "recovering": (_Gauge, ("stage",), "1 until the partition has recovered; it then has no other metric"),
    "rows": (_Counter, (), "Rows that reached the model, rejected ones included"),
    "rejected_rows": (_Counter, ("stage", "reason"), "Records set aside"),
    "lag_records": (
        _Gauge,
        ("stage",),
        "Records of the stage's input that it has yet to take; for an internal log, about as many rows",
    ),
    "latency_seconds": (HistogramMetricFamily, ("stage",), "From a record's Kafka timestamp to its output's commit"),
    "scored_rows": (_Counter, (), "Rows whose prediction was compared with a label"),
    "correct_rows": (_Counter, (), "Scored rows that the model got right"),
    "baseline_correct_rows": (_Counter, ("baseline",), "Scored rows that a baseline got right"),
    "class_rows": (_Counter, ("class",), "Scored rows of the class"),
    "class_predictions": (_Counter, ("class",), "Scored rows that were predicted to be of the class"),
    "class_correct_rows": (_Counter, ("class",), "Scored rows that were rightly predicted to be of the class"),
    "threshold_flagged_rows": (_Counter, _CURVE, "Scored rows that gave the class at least this probability"),
    "threshold_correct_rows": (_Counter, _CURVE, "Those of the flagged rows that were of the class"),
    "threshold_band_rows": (_Counter, _CURVE, "Those of the correct rows that are under the next threshold"),
    "absolute_error": (_Counter, (), "Sum over scored rows, in the target's unit"),
    "baseline_absolute_error": (_Counter, ("baseline",), "Sum over scored rows, in the target's unit"),
    "squared_error": (_Counter, (), "Sum over scored rows"),
    "interval_rows": (_Counter, (), "Scored rows that had an interval"),
    "covered_rows": (_Counter, (), "Scored rows whose target lay in its interval"),
    "changes": (_Counter, ("kind",), "Change events"),
    "last_change_timestamp_seconds": (_Gauge, ("kind", "feature"), "When the latest event came, and what moved most"),
    "concept": (_Gauge, (), "The concept that repro is in; for other learners, the shifts and drifts so far"),
    "feature_drift_ratio": (_Gauge, ("feature",), "Evidence that the field has moved; 1 or more is an event"),
    "clusters": (_Gauge, (), "Clusters at the last offline step"),
    "cluster_weight_ratio": (_Gauge, ("rank",), "Share of the weight, heaviest cluster first"),
    "sampled_rows": (_Gauge, (), "The latest rows, which the other sampled metrics are over"),
    "sampled_noise_rows": (_Gauge, (), "Sampled rows that are in no cluster"),
    "sampled_outlier_rows": (_Gauge, (), "Sampled rows with an outlier score over 0.5"),
    "sampled_distance": (_Gauge, (), "Sum of the sampled rows' distances from their centres, in scaled units"),
    "waiting_rows": (_Gauge, (), "Rows that wait for a label"),
    "waiting_age_seconds": (_Gauge, (), "Sum of the waiting rows' ages, by the records' time"),
    "early_labels": (_Counter, (), "Labels that came when no row had their id"),
    "join_outcomes": (_Counter, ("outcome",), "What became of rows and late labels"),
    "groups": (_Gauge, (), "Groups that have a model"),
    "frozen": (_Gauge, (), "1 while learning is frozen"),
    "state_bytes": (_Gauge, ("stage",), "Size of the last checkpoint, without waiting rows and groups' models"),
    "checkpoint_timestamp_seconds": (_Gauge, ("stage",), "When the last checkpoint was taken"),
    "unsaved_records": (_Gauge, ("stage",), "Records since the last checkpoint, which a recovery would replay"),
    "recovery_duration_seconds": (_Gauge, ("stage",), "How long the last recovery took, replay included"),
}


class WorkerCollector(Collector):
    def __init__(self, stages: Sequence[StageStatus]) -> None:
        self._stages = stages

    def collect(self) -> Iterator[Metric]:
        families = {
            name: kind(f"tideturn_{name}", meaning, labels=("pipeline", "partition", *labels))
            for name, (kind, labels, meaning) in METRICS.items()
        }
        healthy = _Gauge(
            "tideturn_healthy", "0 if the stage has stopped, is stuck or keeps failing", labels=("pipeline", "stage")
        )
        for stage in self._stages:
            healthy.add_metric((stage.config.name, stage.config.role), not any(stage.why_unhealthy()))
            for status in stage.partitions:
                place, role, committed = (stage.config.name, str(status.number)), stage.config.role, status.committed
                families["recovering"].add_metric((*place, role), not committed)
                if committed:
                    for name, labels, value in _samples(status, *committed):
                        families[name].add_metric((*place, *labels), value)
                    counts, total = status.latencies
                    buckets = list(zip([*map(str, LATENCY_BOUNDS), "+Inf"], accumulate(counts), strict=True))
                    families["latency_seconds"].add_metric((*place, role), buckets, total)
        yield healthy
        yield from (family for family in families.values() if family.samples)


def _samples(status: PartitionStatus, progress: Progress, reading: Reading) -> Iterator[Sample]:
    role = status.config.role
    yield "lag_records", (role,), status.lag
    yield "recovery_duration_seconds", (role,), status.recovery_seconds
    if progress.checkpointed_at:
        yield "checkpoint_timestamp_seconds", (role,), progress.checkpointed_at
        yield "unsaved_records", (role,), status.unsaved
        yield "state_bytes", (role,), progress.state_bytes
    if role != "joiner":
        # A counter must be seen at 0, or its first rise is lost.
        yield from (("rejected_rows", (role, code), progress.rejected.get(code, 0)) for code in REJECTION_CODES)
    if role == "model":
        yield from _model_samples(progress, task_type(status.config.spec))
    drift: dict[tuple[str, ...], float] = {}
    for sample in reading():
        if sample[0] == "feature_drift_ratio":
            drift.setdefault(sample[1], sample[2])
        else:
            yield sample
    # An event starts the evidence afresh, so the fields that it names are held up for a while.
    drift |= {(name,): 1 + 1 / (1 + place) for name, place in status.lately_named().items()}
    yield from (("feature_drift_ratio", labels, value) for labels, value in drift.items())


def _model_samples(progress: Progress, task: type[Task]) -> Iterator[Sample]:
    yield "rows", (), progress.rows
    yield from (("changes", (kind,), progress.changes.get(kind, 0)) for kind in task.event_kinds)
    if last := progress.last_change:
        yield "last_change_timestamp_seconds", (last.kind, last.feature), last.time
    if progress.sums:
        yield "concept", (), progress.concept
        yield "scored_rows", (), progress.scored
        metric = task.summed_metric
        for name, total in progress.sums.items():
            yield (metric, (), total) if name == "model" else (f"baseline_{metric}", (name,), total)
