"""What the k-NN classifier and regressor share. docs/learners/knn.md describes the method."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta

from tideturn.learners.base import NO_MEMOS, Arrays, Floats, Names, Settings, Shape, SupervisedLearner, resized
from tideturn.learners.neighbours.distances import CHEBYSHEV, DISTANCES
from tideturn.learners.neighbours.relevance import LOG_WEIGHT, N_STATISTICS
from tideturn.learners.neighbours.selecting import new_keys
from tideturn.learners.neighbours.voting import Ballot, best_k, run_rows, share_out
from tideturn.learners.neighbours.window import FACTOR, HEADER, REACH, Window, lay_out, spare_places
from tideturn.learners.recency import new_recency, recency_from, recency_state, resized_recency, spans_of
from tideturn.learners.scaling import new_scales

_NO_LABELS, _NO_TARGETS = np.zeros(0, np.int64), np.zeros(0)
_KS = (1, 2, 4, 8, 16)
_SHORT_MEMORIES = (32, 256)
_FIRST_CAPACITY = 16
_FEATURES_SHOWN = 20


class KNNSettings(Settings, frozen=True):
    window: Annotated[int, Meta(ge=1, le=16384, description="Labelled rows to remember")] = 2048
    short_memories: Annotated[bool, Meta(description="Also consult the last 32 and the last 256 rows")] = True
    k: Annotated[int, Meta(ge=0, le=50, description="Neighbours that vote; 0 chooses by the running error")] = 0
    distance: Annotated[
        Literal["weighted", "euclidean", "manhattan", "chebyshev", "cosine", "matching", "jaccard"],
        Meta(description="The measure; weighted is Euclidean with learned feature weights"),
    ] = "weighted"
    scale: Annotated[bool, Meta(description="Use z-scores, except for cosine, matching and Jaccard")] = True
    equal_votes: Annotated[bool, Meta(description="Count a far neighbour as much as a near one")] = False
    max_work: Annotated[int, Meta(ge=1000, le=10**9, description="Most values that a row is compared with")] = 131072


class Neighbours(SupervisedLearner):
    """For a blend, `run_experts` also gives each memory's own answer, from the same scan."""

    settings_type = KNNSettings
    leans_on_recent_labels = True
    classifying: ClassVar[bool]

    def __init__(self, settings: KNNSettings) -> None:
        super().__init__(settings)
        shorter = [length for length in _SHORT_MEMORIES if settings.short_memories and length < settings.window]
        self.memories = np.array([*shorter, settings.window])
        self.ks = np.array([settings.k] if settings.k else _KS)
        metric = DISTANCES.index(settings.distance)
        scaled = settings.scale and metric <= CHEBYSHEV
        header = (metric, scaled, self.classifying, settings.equal_votes, settings.window, settings.max_work, 0, 0)
        self._install(
            {
                "header": np.array([header], HEADER),
                "rows": np.zeros((0, 0)),
                "truths": np.zeros(0),
                "scales": new_scales(1),
                "frame": np.zeros((2, 0)),
                "relevance": np.zeros((N_STATISTICS, 0)),
                "errors": np.zeros((len(self.memories), len(self.ks))),
                **recency_state(new_recency()),
            }
        )

    @property
    def expert_names(self) -> list[str]:
        return [f"knn, last {length} rows" for length in self.memories]

    @property
    def memo_width(self) -> int:
        return 2 * len(self.memories) * int(self.ks[-1])

    def reshape(self, shape: Shape) -> None:
        arrays, known, n_features = self.state(), len(self.shape.n_values), len(shape.n_values)
        only_categories_are_new = n_features == known and shape.n_classes == self.shape.n_classes
        self.shape = shape
        if only_categories_are_new:
            return
        if n_features > known:
            arrays["rows"] = resized(arrays["rows"], len(arrays["rows"]), n_features)
            arrays["rows"][:, known:] = np.nan
            arrays["scales"] = np.hstack(
                [arrays["scales"][:, :known], new_scales(n_features - known), arrays["scales"][:, known:]]
            )
            arrays["relevance"] = resized(arrays["relevance"], N_STATISTICS, n_features)
            arrays["frame"] = resized(arrays["frame"], 2, n_features)
            # A number to be scaled counts for nothing until its scale is known.
            arrays["frame"][FACTOR, known:] = [
                n > 0 or not arrays["header"]["scaled"][0] for n in shape.n_values[known:]
            ]
        self._install(arrays)

    def shorten(self, length: int) -> None:
        """Remember at most this many rows from now on. The oldest go."""
        arrays = self.state()
        n_learned, former = int(arrays["header"]["n_learned"][0]), int(arrays["header"]["window"][0])
        if length >= former:
            return
        kept = np.arange(max(n_learned - length, 0), n_learned)
        places = kept[np.argsort(kept % length)] % former
        arrays["header"]["window"] = length
        self._install(arrays | {name: arrays[name][places] for name in ("rows", "truths")})

    def run(self, rows: Floats, truths: Any, outputs: Floats, /) -> None:
        self.run_experts(rows, truths, outputs, self._unwanted)

    def run_late(self, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        self.run_experts(rows, truths, outputs, self._unwanted, memos)

    def run_experts(
        self, rows: Floats, truths: Any, outputs: Floats, opinions: Floats, memos: Floats = NO_MEMOS
    ) -> None:
        """`run`, or with `memos` `run_late`, that also fills `opinions`: [row, memory, class or 1]. All in C order."""
        labels, targets = (truths, _NO_TARGETS) if self.classifying else (_NO_LABELS, truths)
        done = 0
        while True:
            done = run_rows(
                self.window, self.ballot, rows, labels, targets, self.label_ages, outputs, opinions, memos, done
            )
            if done == len(rows):
                return
            self._install(self.state())

    def describe(self, names: Names) -> dict[str, Any]:
        errors, shares = self.ballot.errors, np.zeros(len(self.memories))
        share_out(errors, shares)
        n_scanned = min(len(self.state()["rows"]), int(self.window.span[REACH]))
        weights = np.exp(self.window.relevance[LOG_WEIGHT])
        return {
            "memories": [
                {"rows": min(int(length), n_scanned), "k": int(self.ks[best_k(error)]), "share": float(share)}
                for length, error, share in zip(self.memories, errors, shares, strict=True)
            ],
            "features": [
                {"feature": names.features[f], "weight": float(weights[f])}
                for f in np.argsort(-weights, kind="stable")[:_FEATURES_SHOWN]
            ],
        }

    def state(self) -> Arrays:
        window = self.window
        n_learned = int(window.header["n_learned"][0])
        return {
            "header": window.header,
            "rows": window.rows[:n_learned],
            "truths": window.truths[:n_learned],
            "scales": window.scales,
            "frame": window.frame,
            "relevance": window.relevance,
            "errors": self.ballot.errors,
            **recency_state(self.ballot.recency),
        }

    def restore(self, arrays: Arrays) -> None:
        self._install({name: array.copy() for name, array in arrays.items()})

    def _install(self, arrays: Arrays) -> None:
        """Build everything around a state, with room for twice its rows."""
        n_features, most = len(self.shape.n_values), int(self.ks[-1])
        width = self.shape.n_classes if self.classifying else 1
        capacity = min(max(2 * len(arrays["rows"]), _FIRST_CAPACITY), int(arrays["header"]["window"][0]))
        self.window = Window(
            header=arrays["header"],
            rows=resized(arrays["rows"], capacity),
            truths=resized(arrays["truths"], capacity),
            scales=arrays["scales"],
            frame=arrays["frame"],
            relevance=arrays["relevance"],
            categorical=np.minimum(np.array(self.shape.n_values, np.int64), 1),
            weights=np.zeros(n_features, np.float32),
            points=np.zeros((n_features, spare_places(capacity) + capacity), np.float32),
            span=np.zeros(2, np.int64),
        )
        memo = np.zeros(self.memo_width)
        self.ballot = Ballot(
            memories=self.memories,
            ks=self.ks,
            errors=arrays["errors"],
            recency=resized_recency(recency_from(arrays), width),
            spans=spans_of(self.memories.tolist()),
            stale=np.zeros(width),
            shares=np.zeros(len(self.memories)),
            votes=np.zeros((len(self.memories), len(self.ks), width)),
            neighbours=memo.reshape(-1, 2, most),
            memo=memo,
            places=np.zeros(most, np.int64),
            disagreements=np.zeros(most),
            evidence=np.zeros(n_features),
            query=np.zeros(n_features, np.float32),
            sums=np.zeros((2, capacity), np.float32),
            keys=new_keys(capacity),
            found=np.zeros(most + 1, np.int32),
        )
        self._unwanted = np.zeros((1, len(self.memories), width))
        lay_out(self.window)
