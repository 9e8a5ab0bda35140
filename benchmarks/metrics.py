"""What metrics cost a busy worker, as a share of its time.

Their work is timed directly: two workers differ by more than that from run to run, with metrics or without.
"""

import tempfile
import time
import timeit
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest

from benchmarks.sweep.shapes import SHAPES
from benchmarks.timing import print_row
from tideturn.agents.kafka.fetches import ROWS_PER_FETCH
from tideturn.agents.kafka.transactions import first_commit
from tideturn.agents.monitoring.metrics import WorkerCollector
from tideturn.agents.monitoring.status import PartitionStatus, StageStatus
from tideturn.agents.processors.model import ModelProcessor
from tideturn.config import load_config
from tideturn.formats.decoder import Record
from tideturn.pipeline.input.records import RecordReader
from tideturn.topics import Progress

ROWS_PER_SECOND, COMMITS_PER_SECOND, SCRAPE_SECONDS = 300_000, 40, 5


def seconds(work):
    return timeit.timeit(work, timer=time.process_time, number=100) / 100


def share(config, shape, n_partitions):
    model = ModelProcessor(config, 0, first_commit(config.topics), None)
    rows, labels = zip(*shape.pairs("classification", 5000), strict=True)
    model.pipeline.process(RecordReader(config.spec).read(list(rows), labels))
    statuses = [PartitionStatus(config, number, is_read=True) for number in range(n_partitions)]
    records = [Record(0, int(1000 * time.time()), None, None)] * ROWS_PER_FETCH
    (registry := CollectorRegistry()).register(WorkerCollector([StageStatus(config, True, statuses)]))
    per_second = seconds(lambda: [s.show(model.scored(Progress()), model.reading()) for s in statuses])
    per_fetch = seconds(lambda: (statuses[0].took(records), statuses[0].has_committed(True)))
    per_commit, per_scrape = (
        seconds(lambda: model.scored(Progress())),
        seconds(lambda: generate_latest(registry)),
    )
    flowing = per_fetch * ROWS_PER_SECOND / ROWS_PER_FETCH + per_commit * max(COMMITS_PER_SECOND, 2 * n_partitions)
    return per_second + flowing + per_scrape / SCRAPE_SECONDS


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "c.toml").write_text('[pipelines.p]\ninput = "t"\ntarget = "label"\nlearner = "vfdt"')
        config = load_config(Path(folder, "c.toml"))["p"]
    print_row("Shape", "1 partition", "8", "64", heading=True)
    for name in ("3 features", "500 features", "100 classes"):
        print_row(name, *(f"{share(config, SHAPES[name], n):.2%}" for n in (1, 8, 64)))


if __name__ == "__main__":
    main()
