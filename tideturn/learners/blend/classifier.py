"""The default classifier. docs/learners/auto.md describes the method."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, ClassLearner, Floats, Ints, Names, Settings, Shape
from tideturn.learners.blend.experts import Blend, Member, Memories, Panel, Rates
from tideturn.learners.blend.label_order import LABEL_EXPERTS, new_label_order, resized_label_order
from tideturn.learners.blend.mixing import mix
from tideturn.learners.blend.pooling import POOL_STATE, new_pools, resized_pools
from tideturn.learners.boosting.learners import FIRST_SHARE, MEGABYTES, N_TREES, TwoStages
from tideturn.learners.ensembles.forest import FOREST_MEMORY, Forest, ForestSettings
from tideturn.learners.fallback import fallback_bytes, fallback_state, new_fallback, resized_fallback
from tideturn.learners.linear.classifier import RATE_MEMORIES
from tideturn.learners.linear.descent import N_RATES, RATES
from tideturn.learners.linear.model import LinearSettings
from tideturn.learners.linear.softmax import SoftmaxClassifier
from tideturn.learners.neighbours.base import KNNSettings
from tideturn.learners.neighbours.classifier import NeighbourVotes
from tideturn.learners.trees.vfdt import VFDT, VFDTSettings

_FIRST_WEIGHT = 0.7  # Of all learners together: under 1, since young ones are too sure of themselves.
# About how many labels it takes the tree to echo a run. In a long run, it grows leaves that know no other class.
_TREE_MEMORY = 2048
_LINEAR_SHARE = 0.25  # Of the blend's memory.
_NEIGHBOURS_SHARE = 0.5  # The most that the k-NN takes of what the linear models leave.
_BYTES_PER_FEATURE = 1000  # For the learners' scales, fences and feature weights.


class AutoSettings(Settings, frozen=True):
    trees: Annotated[int, Meta(ge=1, le=500, description="Trees in the forest")] = 10
    window: Annotated[int, Meta(ge=1, le=16384, description="Labelled rows that the k-NN remembers")] = 2048
    max_megabytes: Annotated[float, Meta(gt=0, le=4096, description="Memory cap")] = MEGABYTES
    seed: Annotated[int, Meta(ge=0, le=2**32, description="Seed of the forest")] = 0


class _InnerForest(Forest):
    leans_on_recent_labels = False  # The blend has one fallback for all its learners.


class BlendClassifier(Blend, ClassLearner):
    """A calibrated blend of a forest, a tree, k-NN, linear models and the order of labels."""

    settings_type = AutoSettings
    leans_on_recent_labels = True

    def __init__(self, settings: AutoSettings, share: float = FIRST_SHARE) -> None:
        super().__init__(settings)
        self._share = np.array([share])
        self._forest = _InnerForest(ForestSettings(trees=settings.trees, seed=settings.seed))
        self._tree = VFDT(VFDTSettings())
        self._neighbours = neighbours = NeighbourVotes(KNNSettings(window=settings.window))
        linear = SoftmaxClassifier(LinearSettings(max_megabytes=_LINEAR_SHARE * share * settings.max_megabytes))
        self.panel = Panel(
            Member("forest", self._forest),
            Member("vfdt", self._tree),
            Memories("knn", neighbours),
            Rates("linear", linear, list(RATES)),
        )
        self.experts = [*self.panel.experts, *LABEL_EXPERTS]
        n_learners = len(self.panel.experts)
        self.pools = new_pools(np.pad(np.full(n_learners, _FIRST_WEIGHT / n_learners), (0, len(LABEL_EXPERTS))))
        self.order = new_label_order()
        self.fallback = new_fallback(
            0, [FOREST_MEMORY, _TREE_MEMORY, *neighbours.memories, *map(RATE_MEMORIES.__getitem__, RATES)]
        )

    @property
    def memo_width(self) -> int:
        return self.panel.memo_width + 1 + (len(self.experts) + len(self.pools.weights)) * self.shape.n_classes

    def reshape(self, shape: Shape) -> None:
        self.shape, n_classes = shape, shape.n_classes
        self.pools, self.order = resized_pools(self.pools, n_classes), resized_label_order(self.order, n_classes)
        self._share_memory(shape)
        self.panel.reshape(shape, n_classes)
        self._opinions = np.zeros((len(self.experts), n_classes))

    def _share_memory(self, shape: Shape) -> None:
        """The linear models come first, since with very many features and classes they make the most of a byte."""
        cap, n_columns = self._share[0] * self.settings.max_megabytes * 1e6, len(shape.n_values) + 1
        # Each feature has a weight and a step size for each class and rate, however low the cap is.
        linear = max(_LINEAR_SHARE * cap, 16 * N_RATES * shape.n_classes * n_columns)
        spare = max(cap - linear - _BYTES_PER_FEATURE * n_columns - self.order.followers.nbytes, cap / 8)
        self.fallback = resized_fallback(self.fallback, shape, spare)
        window = max(1, min(self.settings.window, int(_NEIGHBOURS_SHARE * spare / (8 * n_columns))))
        self._neighbours.shorten(window)
        for_trees = spare - fallback_bytes(self.fallback) - 8 * n_columns * window
        self._forest.max_bytes, self._tree.max_bytes = 2 * for_trees / 3, for_trees / 3

    def _run_block(self, rows: Floats, truths: Ints, ages: Ints, outputs: Floats, memos: Floats) -> None:
        said, start = self.panel.consult(rows, truths, memos), self.panel.memo_width
        mix(self.pools, self.order, self.fallback, said, self._opinions, rows, truths, ages, outputs, memos, start)

    def describe(self, names: Names) -> dict[str, Any]:
        """An expert's two weights in a class's score, and the share of the answer that it gives alone."""
        pooled, alone = np.split(self.pools.trust, [len(self.pools.weights)])
        columns = np.vstack([(pooled @ self.pools.weights).reshape(2, -1), alone]).round(3).tolist()
        return {
            "experts": [
                {"expert": expert, "weight": weight, "linear_weight": linear, "share_alone": share}
                for expert, weight, linear, share in zip(self.experts, *columns, strict=True)
            ]
        }

    def restore(self, arrays: Arrays) -> None:
        """A blend that was stored in format 1 keeps the whole of its memory cap, since it may have filled it."""
        if arrays["memory_share"][0] != self._share[0]:
            shape = self.shape
            BlendClassifier.__init__(self, self.settings, arrays["memory_share"][0])
            self.reshape(shape)
        super().restore(arrays)

    def _own_arrays(self) -> Arrays:
        return (
            {name: getattr(self.pools, name) for name in POOL_STATE}
            | self.order._asdict()
            | fallback_state(self.fallback)
            | {"memory_share": self._share}
        )


class AutoClassifier(TwoStages, ClassLearner):
    """A calibrated blend of forests, k-NN, linear models, hashed ids and words, and boosted trees. Needs no tuning."""

    settings_type, for_groups = AutoSettings, BlendClassifier

    def __init__(self, settings: AutoSettings) -> None:
        super().__init__(settings, BlendClassifier(settings), N_TREES, settings.max_megabytes)
