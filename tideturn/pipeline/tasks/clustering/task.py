"""Placing each row among the clusters, learning it, and now and then finding the clusters anew."""

import copy
from typing import Any, Self

import numpy as np

from tideturn.errors import ConfigError, quoted
from tideturn.learners.base import UNLABELLED, Arrays, Floats, Ints, Names, Shape
from tideturn.learners.clustering.base import NOISE, ClusterLearner, Grouping
from tideturn.learners.clustering.macro import group_summaries
from tideturn.learners.clustering.summaries import Summaries
from tideturn.learners.compiling import entry_kernel
from tideturn.pipeline.features.rows import Rows
from tideturn.pipeline.groups.records import Group
from tideturn.pipeline.tasks.base import Answers, Context, Event, Listing, Reading, Sample, Task
from tideturn.pipeline.tasks.clustering.answers import ClusterAnswers
from tideturn.pipeline.tasks.clustering.quality import quality
from tideturn.pipeline.tasks.clustering.space import Space, counts_up
from tideturn.pipeline.tasks.clustering.timeline import Timeline
from tideturn.pipeline.tasks.clustering.tracking import carry_ids
from tideturn.pipeline.tasks.clustering.view import View, empty_view, new_places, new_view, place, widened

IDS_PER_PARTITION = 10**9
MAX_CLUSTERS_SHOWN = 12  # As metrics.

_CHECKS_PER_REFRESH = 8
_STRANGE_SHARE = 0.15  # With more outliers than this since the last check, the clusters are found early.
_CALIBRATION_ROWS, _SAMPLED_ROWS = 300, 200
_FIRST_START, _START_GROWTH = 4, 3
_ROWS, _NEXT_CHECK, _REFRESHED_AT, _N_STRANGE, _NEXT_ID = range(5)


@entry_kernel
def _keep(ring: Floats, ring_labels: Ints, counters: Ints, features: Floats, labels: Ints, scores: Floats) -> bool:
    """True if a check is due, or the next row would go to the ring's start."""
    for i in range(len(labels)):
        slot = counters[_ROWS] % len(ring)
        for f in range(features.shape[1]):
            ring[slot, f] = features[i, f]
        ring_labels[slot] = labels[i]
        counters[_N_STRANGE] += not scores[i] <= 0.5
        counters[_ROWS] += 1
    return bool(counters[_ROWS] == counters[_NEXT_CHECK] or counters[_ROWS] % len(ring) == 0)


class Clustering(Task):
    """During the warm-up, rows are only kept, and the learner is started anew on them from time to time.

    Rows are placed by the last offline step, so the learner is given them only when it is next needed.
    """

    needs_target, has_listings, event_kinds = False, True, ("clusters",)
    learner: ClusterLearner

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings = self.learner.settings
        self.space, self._view, self._timeline = Space(self._settings.scaling), empty_view(), Timeline()
        self._counters = np.array([0, _FIRST_START, 0, 0, context.partition * IDS_PER_PARTITION])
        # A ring of the latest rows.
        self._recent = np.zeros((self._settings.warm_up, 0))
        self._recent_labels = np.full(self._settings.warm_up, UNLABELLED)
        self._n_given = 0  # Rows that the learner has had, or need not have.
        self.one_answer = ClusterAnswers(*new_places(1))

    def reshape(self, shape: Shape) -> None:
        self._catch_up()
        self.shape = shape
        self.space.reshape(shape)
        features, declared = self.schema.features[: len(shape.n_values)], self.spec.declared_fields
        self._may_be_ids = np.array([name not in declared for name in features], bool)
        added = len(shape.n_values) - self._recent.shape[1]
        self._recent = np.pad(self._recent, ((0, 0), (0, added)), constant_values=np.nan)
        self._view = widened(self._view, len(self.space.axes))
        if len(self.space.axes) > len(self.learner.shape.n_values):
            self.learner.reshape(Shape((0,) * len(self.space.axes)))

    def predict(self, rows: Rows, into: Any = None) -> ClusterAnswers:
        answers: ClusterAnswers = ClusterAnswers(*new_places(len(rows.labels))) if into is None else into
        place(self._view, self.space.embed(rows.features), answers.part(slice(None)))
        return answers

    def process(self, rows: Rows, into: Any = None, answered: Any = None) -> tuple[Answers, list[Event]]:
        if self.frozen:
            return self.predict(rows, into) if answered is None else answered, []
        answers = ClusterAnswers(*new_places(len(rows.labels))) if into is None else into
        counters, events, done = self._counters, [], 0
        self._timeline.add(rows.times, int(counters[_ROWS]))
        while done < len(rows.labels):
            seen, capacity = int(counters[_ROWS]), len(self._recent)
            room = min(int(counters[_NEXT_CHECK]) - seen, capacity - seen % capacity)
            part = slice(done, done + room)
            features, labels = rows.features[part], rows.labels[part]
            scores = place(self._view, self.space.embed(features), answers.part(part))[2]
            done += len(labels)
            if _keep(self._recent, self._recent_labels, counters, features, labels, scores):
                self._catch_up()
                if counters[_ROWS] == counters[_NEXT_CHECK]:
                    events += [(done - 1, fields) for fields in self._check()]
        return answers if answered is None else answered, events

    def move_to(self, partition: int) -> None:
        first = partition * IDS_PER_PARTITION
        self._view = self._view._replace(ids=self._view.ids % IDS_PER_PARTITION + first)
        self._counters[_NEXT_ID] = self._counters[_NEXT_ID] % IDS_PER_PARTITION + first

    def roll_back(self, earlier: Self) -> None:
        """No id is used a second time."""
        shape, next_id = self.shape, self._counters[_NEXT_ID]
        self.space, self._view, self._timeline = earlier.space, earlier._view, earlier._timeline
        self._recent, self._recent_labels, self._n_given = earlier._recent, earlier._recent_labels, earlier._n_given
        self.learner, self._counters = earlier.learner, earlier._counters
        self._counters[_NEXT_ID] = next_id
        self.reshape(shape)

    def adopt(self, keyed: Any, group: Group) -> None:
        own = keyed.task_of(group)
        self.restore(own.state(), own.learner.state(), own.shape)

    def reading(self) -> Reading:
        shares, placed = sorted(self.shares().values(), reverse=True), self.placed(_SAMPLED_ROWS)[1]
        samples: list[Sample] = [("clusters", (), len(shares))]
        for rank, share in enumerate(shares[:MAX_CLUSTERS_SHOWN], 1):
            samples.append(("cluster_weight_ratio", (str(rank),), share))
        if shares:
            samples += [
                ("sampled_rows", (), len(placed)),
                ("sampled_noise_rows", (), int((placed.ids == NOISE).sum())),
                ("sampled_outlier_rows", (), int((placed.outlier_scores > 0.5).sum())),
                ("sampled_distance", (), float(placed.distances.sum())),
            ]
        return samples.__iter__

    def report(self, horizon: int | str | None = None) -> dict[str, Any]:
        """The clusters as of now, and their scores on the latest rows. A horizon is in rows, or a duration."""
        task = self.up_to_date()
        summaries, used = task.summaries(horizon)
        view, clusters, _ = task._find_clusters(summaries)
        features, labels = task._latest(used or len(self._recent))
        ids, distances, _ = place(view, task.space.embed(features))
        listed = {"clusters": task._listed(view, clusters)} | ({"horizon": used} if horizon else {})
        return listed | quality(ids, distances, labels, view.centres)

    def describe(self) -> dict[str, Any]:
        task = self.up_to_date()
        return task.learner.describe(Names(task.space.dimension_names(self.schema.names), [], []))

    def warnings(self) -> list[str]:
        unused = self.space.unused_features()
        return [
            f"{quoted(self.schema.features[f])} only counts up, so it is left out; list it under `ignore` or `numeric`"
            for f in unused[counts_up(self._latest(len(self._recent))[0].T[unused])]
        ]

    def shares(self) -> dict[int, float]:
        """Each cluster's share of the weight, as of the last offline step."""
        weights = np.bincount(self._view.owners, np.exp(-self._view.rarity), len(self._view.ids))
        return dict(zip(self._view.ids.tolist(), weights.tolist(), strict=True))

    def centres_by_id(self) -> dict[int, dict[str, Any]]:
        centres = [centre for centre, _ in self.centres(self._view.centres.T)]
        return dict(zip(self._view.ids.tolist(), centres, strict=True))

    def placed(self, n_rows: int) -> tuple[Floats, ClusterAnswers]:
        """The latest rows' features, and where they would be placed now."""
        features = self._latest(n_rows)[0]
        return features, ClusterAnswers(*place(self._view, self.space.embed(features)))

    def up_to_date(self) -> "Clustering":
        """This task or, during the warm-up, a copy whose learner has seen every row."""
        self._catch_up()
        if not 0 < self._counters[_ROWS] < self._settings.warm_up:
            return self
        task = copy.copy(self)
        task.space = copy.deepcopy(self.space)
        task._start()
        return task

    def summaries(self, horizon: int | str | None) -> tuple[Summaries, int | None]:
        if horizon is None or not self._counters[_ROWS]:
            return self.learner.summaries(), None
        n_rows = self._timeline.rows_within(horizon, int(self._counters[_ROWS]))
        if n_rows < 1:
            raise ConfigError("a horizon must be at least one row")
        return self.learner.recent_summaries(n_rows)

    def centres(self, means: Floats) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        return self.space.centres(means, self.schema.names, self._latest(len(self._recent))[0])

    def state(self) -> Arrays:
        self._catch_up()
        kept = slice(int(self._counters[_ROWS]))
        own = {"counters": self._counters, "recent": self._recent[kept], "recent_labels": self._recent_labels[kept]}
        return own | self.space.state() | self._view._asdict() | self._timeline.state()

    def restore(self, arrays: Arrays, learner_arrays: Arrays, shape: Shape) -> None:
        self.reshape(shape)
        self.learner.restore(learner_arrays)
        self.space.restore(arrays)
        self._timeline.restore(arrays)
        self._view, self._counters = View(*map(arrays.__getitem__, View._fields)), arrays["counters"]
        self._recent[: len(arrays["recent"])] = arrays["recent"]
        self._recent_labels[: len(arrays["recent"])] = arrays["recent_labels"]
        self._n_given = int(self._counters[_ROWS])

    def _catch_up(self) -> None:
        first, self._n_given = self._n_given, int(self._counters[_ROWS])
        if self._settings.warm_up <= first < self._n_given:
            slot = first % len(self._recent)
            self.learner.learn(self.space.embed(self._recent[slot : slot + self._n_given - first]))

    def _check(self) -> list[dict[str, Any]]:
        counters, settings = self._counters, self._settings
        seen, period = int(counters[_ROWS]), max(1, settings.refresh // _CHECKS_PER_REFRESH)
        strange, counters[_N_STRANGE] = counters[_N_STRANGE] > _STRANGE_SHARE * period, 0
        counters[_NEXT_CHECK] = (
            min(seen * _START_GROWTH, settings.warm_up) if seen < settings.warm_up else seen + period
        )
        if seen <= settings.warm_up:
            self._start()
        else:
            self.space.fit(self._recent, self._may_be_ids, anew=False)
            if not strange and seen + period - counters[_REFRESHED_AT] <= settings.refresh:
                return []
        self._view, clusters, events = self._find_clusters(self.learner.summaries())
        counters[_REFRESHED_AT], counters[_NEXT_ID] = seen, self._view.ids.max(initial=counters[_NEXT_ID] - 1) + 1
        return [*(events if seen > settings.warm_up else []), Listing(clusters=self._listed(self._view, clusters))]

    def _start(self) -> None:
        sample, shape = self._recent[: self._counters[_ROWS]], self.learner.shape
        self.space.fit(sample, self._may_be_ids, anew=True)
        self.learner = type(self.learner)(self._settings)
        self.learner.reshape(shape)
        self.learner.start(self.space.embed(sample))

    def _find_clusters(self, summaries: Summaries) -> tuple[View, Summaries, list[dict[str, Any]]]:
        method, previous_k = self._settings.macro, len(self._view.ids)
        if not len(summaries.weights):
            grouping = Grouping(np.zeros(0, np.int64))
        elif method == "auto":
            grouping = self.learner.group(summaries, previous_k)
        else:
            grouping = Grouping(group_summaries(summaries, method, self._settings.k, previous_k))
        view, clusters = new_view(summaries, grouping, self.space.embed(self._latest(_CALIBRATION_ROWS)[0]))
        ids, events = carry_ids(self._view, view, int(self._counters[_NEXT_ID]))
        return view._replace(ids=ids), clusters, events

    def _latest(self, n_rows: int) -> tuple[Floats, Ints]:
        seen = int(self._counters[_ROWS])
        slots = np.arange(seen - min(seen, n_rows, len(self._recent)), seen) % len(self._recent)
        return self._recent[slots], self._recent_labels[slots]

    def _listed(self, view: View, clusters: Summaries) -> list[dict[str, Any]]:
        radii, listed = np.sqrt(clusters.squares.sum(axis=0) / clusters.weights), []
        dimensions = np.array(self.space.dimension_names(self.schema.names), object)
        for c, (centre, commonest) in enumerate(self.centres(clusters.means)):
            cluster: dict[str, Any] = {
                "id": int(view.ids[c]),
                "weight": float(clusters.weights[c]),
                "radius": float(radii[c]),
            }
            cluster |= {"center": centre} | ({"categories": commonest} if commonest else {})
            if view.counted.size:
                cluster["dimensions"] = sorted(set(dimensions[view.counted[:, view.owners == c].any(axis=1)]))
            listed.append(cluster)
        return sorted(listed, key=lambda cluster: cluster["id"])
