import typing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from tests.kit import Driver
from tideturn import Clusterer
from tideturn.learners.clustering.base import Macro
from tideturn.learners.clustering.summaries import merge, of_points, pooled
from tideturn.pipeline.tasks.clustering.merging import merged_clusters
from tideturn.pipeline.tasks.clustering.quality import quality

TWENTY = np.array([23, 25, 24, 23, 21, 31, 32, 30, 31, 30, 37, 35, 38, 37, 39, 42, 43, 45, 43, 45.0])[:, None]


def clouds(centres, n_rows, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(centres), size=n_rows)
    return rng.normal(np.array(centres, float)[labels], 0.3), labels


@pytest.mark.parametrize(("k", "centres", "sse"), [(3, [23.2, 31.5, 41.0], 112.3), (4, [23.2, 30.8, 37.2, 43.6], 27.6)])
def test_the_twenty_number_example(k, centres, sse):
    report = Clusterer("kmeans", k=k, scaling="none").partial_fit(TWENTY).report()
    assert sorted(cluster["center"]["0"] for cluster in report["clusters"]) == pytest.approx(centres)
    assert report["sse"] == pytest.approx(sse)


@given(st.integers(0, 999), st.sampled_from([0, 1e8]))
def test_summaries_merge_and_subtract_like_the_points(seed, shift):
    points = np.random.default_rng(seed).normal(size=(30, 2)) + shift
    whole, parts = pooled(of_points(points), np.zeros(30), 1), pooled(of_points(points), np.arange(30) >= 10, 2)
    assert whole.squares[:, 0] == pytest.approx(30 * points.var(axis=0), rel=1e-6)
    merge(whole, 0, parts, 0, -1.0)
    assert whole.means[:, 0] == pytest.approx(points[10:].mean(axis=0), abs=1e-6)
    assert whole.squares[:, 0] == pytest.approx(20 * points[10:].var(axis=0), rel=1e-5)


@pytest.mark.parametrize("k", [0, 4])
@pytest.mark.parametrize("macro", typing.get_args(Macro))
def test_every_offline_step_finds_four_clouds(macro, k):
    rows, labels = clouds([[0, 0], [8, 0], [0, 8], [8, 8]], 3000)
    assert Clusterer("clustream", macro=macro, k=k).partial_fit(rows, labels).report()["adjusted_rand"] > 0.95


def test_scores_equal_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=500)
    ids = np.where(rng.random(500) < 0.7, labels // 2, rng.integers(-1, 3, 500))
    scores = quality(ids, np.full(500, 2.0), labels, np.array([[0, 0], [3, 4], [9, 9.0]]))
    table = metrics.cluster.contingency_matrix(labels, ids)
    assert scores["adjusted_rand"] == pytest.approx(metrics.adjusted_rand_score(labels, ids))
    assert scores["purity"] == table.max(axis=0).sum() / 500
    assert scores["entropy"] == pytest.approx(stats.entropy(table, base=2) @ table.sum(axis=0) / 500)
    assert (scores["sse"], scores["separation"]) == (4 * (ids >= 0).sum(), 5)


def test_a_heavy_tailed_field_does_not_swamp_the_rest():
    rows, labels = clouds([[0, 0], [5, 5]], 6000)
    bytes_sent = np.random.default_rng(1).pareto(0.8, 6000) * 1000
    assert Clusterer(k=2).partial_fit(np.column_stack([rows, bytes_sent]), labels).report()["purity"] > 0.97


def test_categories_count_towards_distance_and_are_reported():
    rng = np.random.default_rng(0)
    rows = [{"protocol": p, "port": f"{p}{rng.random() < 0.9}", "x": 1} for p in rng.choice(["tcp", "udp"], 3000)]
    clusters = {cluster["center"]["protocol"]: cluster for cluster in Clusterer(k=2).partial_fit(rows).clusters()}
    assert clusters["udp"]["categories"]["port"] == pytest.approx({"udpTrue": 0.9, "udpFalse": 0.1}, abs=0.04)


def test_clusters_that_appear_vanish_split_and_merge_are_announced():
    stages = [[[0, 0], [9, 0]], [[0, 0], [9, 0], [4, 9]], [[0, 0], [9, 0]]]
    gaps = [*np.linspace(0, 4, 20), *[4] * 10, *np.linspace(4, 0, 20), *[0] * 10]
    legs = [clouds(centres, 15_000, seed)[0] for seed, centres in enumerate(stages)]
    legs += [clouds([[0, 0], [9, gap], [9, -gap]], 1500, seed)[0] for seed, gap in enumerate(gaps)]
    model = Clusterer().partial_fit(legs[0])
    left, right = model.predict([[0, 0], [9, 0]]).tolist()
    model.partial_fit(np.vstack(legs[1:]))
    assert [change["event"] for change in model.changes] == ["appeared", "vanished", "split", "merged"]
    assert model.changes[2]["from"] == right
    assert model.predict_one({0: 0, 1: 0}) == left


def test_a_horizon_can_be_a_duration_and_survives_a_restart():
    rows = np.vstack([clouds([[0, 0], [5, 0]], 6000)[0], clouds([[0, 9], [5, 9]], 1500)[0]])
    records = [{"x": x, "y": y, "at": 1.7e12 + 1000 * row} for row, (x, y) in enumerate(rows.tolist())]
    records[-12]["at"] = "2999-01-01"
    driver = Driver(task="clustering", time="at", settings={"k": 2}).send(records)
    driver.save_and_load()
    report = driver.pipeline.report(horizon="15m")
    assert 900 <= report["horizon"] < 1300
    assert [round(cluster["center"]["y"]) for cluster in report["clusters"]] == [9, 9]
    assert driver.send([{"x": 1, "at": "soon"}]).rejected[0][1] == "bad_time"


def test_partitions_have_their_own_ids_and_merge_in_the_users_units():
    places = [[[0, 0], [10, 0]], [[10, 0], [10, 10]]]
    drivers = [
        Driver(p, task="clustering").send([{"x": x, "y": y} for x, y in clouds(places[p], 3000)[0].tolist()])
        for p in (0, 1)
    ]
    first, second = ({cluster["id"] for cluster in driver.clusters[-1]["clusters"]} for driver in drivers)
    assert first and second and not first & second
    merged = merged_clusters([driver.pipeline for driver in drivers], None)
    assert sorted([round(v) for v in cluster["center"].values()] for cluster in merged) == [[0, 0], [10, 0], [10, 10]]
