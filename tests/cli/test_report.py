import re
from html.parser import HTMLParser

import pytest

from tests.kit import command, encoded, messy_stream, records_of
from tideturn.backtesting.history import History, Thinned
from tideturn.generators import Stream
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.records import RecordReader
from tideturn.pipeline.spec import resolve

HOSTILE = "<script>$x^{$[bold]"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def written(tmp_path, records, *arguments):
    (tmp_path / "rows.jsonl").write_bytes(b"\n".join(encoded(records)))
    plain = command(arguments[0], tmp_path / "rows.jsonl", *arguments[1:], "--json")
    reported = command(arguments[0], tmp_path / "rows.jsonl", *arguments[1:], "--json", "--report", tmp_path / "r.html")
    assert reported.status == 0 and reported.out == plain.out
    page = Page(tmp_path / "r.html")
    assert "script" not in page.tags and all(link.startswith("#") for link in page.links)
    return page


def test_a_report_compares_learners_explains_changes_and_keeps_text_as_text(tmp_path):
    rows = records_of(Stream("stagger", period=3000).columns(6000))
    rows = [{HOSTILE: row.pop("size"), **row, "label": [HOSTILE, "no"][row["label"]]} for row in rows]
    page = written(tmp_path, rows, "evaluate", "--target", "label", "--learner", "vfdt", "--learner", "linear")
    assert page.tags.count("svg") == 1 and page.text.count(HOSTILE) >= 3
    assert all(words in page.text for words in ("linear", "always the last label", "Confusion matrix", "shift"))


def test_a_report_draws_clusters_over_time(tmp_path):
    rows = [{HOSTILE: row["x1"], "漢": row["x2"]} for row in records_of(Stream("blobs").columns(3000))]
    page = written(tmp_path, rows, "cluster", "--learner", "kmeans")
    assert page.tags.count("svg") == 2 and "cluster 0" in page.text and HOSTILE in page.text


@pytest.mark.parametrize("n_rows", [1, 30, 3000])
@pytest.mark.parametrize("task", ["classification", "regression", "clustering"])
def test_any_stream_gets_a_report(tmp_path, task, n_rows):
    learner = "kmeans" if task == "clustering" else "linear"
    rows = messy_stream(3, n_rows, task)
    page = written(tmp_path, rows, "evaluate", "--target", "label", "--task", task, "--learner", learner)
    assert re.search(rf"rows\s*{n_rows:,}\s*rejected", page.text)


def test_a_reports_size_does_not_grow_with_the_rows(tmp_path):
    sizes = []
    for n_rows in (6000, 384_000):
        (tmp_path / "rows.csv").write_text(
            command("generate", "stagger", "--rows", n_rows, "--period", n_rows // 200).out
        )
        arguments = "--target", "label", "--learner", "linear", "--report", tmp_path / "r.html"
        assert command("evaluate", tmp_path / "rows.csv", *arguments).status == 0
        sizes.append((tmp_path / "r.html").stat().st_size)
    assert sizes[1] < sizes[0] + 60_000  # At most 60 changes are drawn.


def test_a_history_is_evenly_spaced_and_ends_at_the_last_row():
    pipeline = Pipeline(resolve({"learner": "vfdt"}))
    history, reader = History(pipeline, pipeline.task.totals()), RecordReader(pipeline.spec)
    while (n_rows := min(history.rows_until_due, 20_001 - pipeline.rows)) > 0:
        pipeline.process(reader.read([{"x": 1}] * n_rows, [1] * n_rows))
        history.note(pipeline.task.totals())
    assert [point.row for point in history.points] == [*range(0, 20_000, 100), 20_001]
    thinned = Thinned(10)
    for number in range(100):
        thinned.add(number)
    assert thinned.items == list(range(0, 100, 16))
