"""An adaptive random forest. docs/learners/forest.md lists our choices."""

import math
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Ints, Names, Settings, Shape
from tideturn.learners.detector import new_detectors
from tideturn.learners.ensembles.forest_steps import MEMBER, TREE_STATS, ForestState, run_forest
from tideturn.learners.fallback import ForgetfulClassifier
from tideturn.learners.trees.hoeffding import Tree
from tideturn.learners.trees.leaves import SLOT_ARRAYS
from tideturn.learners.trees.stacking import stack
from tideturn.learners.trees.vfdt import VFDT, VFDTSettings

FOREST_MEMORY = 32  # In labels. The first errors of a run replace the trees with ones that know only its class.

_N_SUBSPACES = 64
_N_WEIGHTS = 1024
_POOLED_ROWS = 1.0  # Leaves are young, and one heavy row would pass for several with no variance.
# The names under which the fields of a `ForestState` are stored.
_STORED_NAMES = {"members": "seats", "tree_stats": "growers", "detectors": "detectors"}


class ForestSettings(Settings, frozen=True):
    trees: Annotated[int, Meta(ge=1, le=500, description="Trees that vote")] = 10
    feature_share: Annotated[float, Meta(gt=0, le=1, description="Share of the features that a leaf sees")] = 0.6
    mean_weight: Annotated[float, Meta(ge=0.1, le=50, description="Mean of a row's Poisson weight in a tree")] = 6.0
    grace_period: Annotated[int, Meta(ge=1, le=10**9, description="Weight at a leaf between split attempts")] = 50
    delta: Annotated[float, Meta(gt=0, lt=1, description="Chance of choosing the wrong split")] = 0.01
    tau: Annotated[float, Meta(ge=0, le=1, description="Gains this close, in bits, are a tie")] = 0.3
    warning_rows: Annotated[float, Meta(ge=50, le=1e12, description="Steady rows between a tree's warnings")] = 1e3
    drift_rows: Annotated[float, Meta(ge=50, le=1e12, description="Steady rows between a tree's replacements")] = 1e5
    max_megabytes: Annotated[float, Meta(gt=0, le=4096, description="Memory cap, for all trees together")] = 32.0
    seed: Annotated[int, Meta(ge=0, le=2**32, description="Seed of the row weights and subspaces")] = 0


def poisson_quantiles(mean: float, count: int) -> Floats:
    """`count` equally likely values, so that a draw is one look-up."""
    chances = (math.exp(k * math.log(mean) - mean - math.lgamma(k + 1)) for k in range(int(4 * mean) + 20))
    return np.searchsorted(list(accumulate(chances)), (np.arange(count) + 0.5) / count).astype(np.float64)


class Forest(ForgetfulClassifier):
    """An adaptive random forest: randomised Hoeffding trees, each replaced when its error rises."""

    settings_type = ForestSettings

    def __init__(self, settings: ForestSettings) -> None:
        super().__init__(settings, FOREST_MEMORY, settings.max_megabytes)
        n_trees, rng = 2 * settings.trees, np.random.default_rng(settings.seed)
        of_tree = VFDTSettings(grace_period=settings.grace_period, delta=settings.delta, tau=settings.tau)
        self.vfdts = [VFDT(of_tree) for _ in range(n_trees)]
        for vfdt in self.vfdts:
            vfdt.leaves = vfdt.leaves._replace(pooled_weight=_POOLED_ROWS * settings.mean_weight)
        members, tree_stats = np.zeros(settings.trees, MEMBER), np.zeros(n_trees, TREE_STATS)
        members["voter"], members["random"] = np.arange(0, n_trees, 2), rng.integers(2**63, size=settings.trees)
        tree_stats["seed"] = rng.integers(2**63, size=n_trees)
        pair = [new_detectors(settings.trees, rows) for rows in (settings.warning_rows, settings.drift_rows)]
        weights = poisson_quantiles(settings.mean_weight, _N_WEIGHTS)
        subspaces = np.zeros((_N_SUBSPACES, 0), np.int64)
        self.arrays = ForestState(
            members, tree_stats, np.stack(pair * 2, axis=1), weights, subspaces, np.zeros(0), np.zeros(0)
        )
        self._trees, self._leaves = stack(self.vfdts)

    @property
    def memo_width(self) -> int:
        return len(self.vfdts)

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        self.shape, n_features = shape, len(shape.n_values)
        for vfdt in self.vfdts:
            vfdt.max_bytes = self.own_bytes / len(self.vfdts)
            vfdt.reshape(shape)
        self._trees, self._leaves = stack(self.vfdts)
        # Drawn feature by feature, so that a new one leaves the subspaces nearly as they were.
        keys = np.random.default_rng(self.settings.seed).random((n_features, _N_SUBSPACES)).T
        subspaces = np.sort(keys.argsort(axis=1)[:, : math.ceil(self.settings.feature_share * n_features)])
        self.arrays = self.arrays._replace(
            subspaces=np.ascontiguousarray(subspaces), visible=np.zeros(n_features), vote=np.zeros(shape.n_classes)
        )

    def _run_fresh(self, rows: Floats, labels: Ints, probabilities: Floats, memos: Floats) -> None:
        done = 0
        while done < len(rows):
            done, is_full = run_forest(self.arrays, self._trees, self._leaves, rows, labels, probabilities, memos, done)
            if is_full:
                for vfdt in self.vfdts:
                    vfdt.make_room()
                self._trees, self._leaves = stack(self.vfdts)

    def describe(self, names: Names) -> dict[str, Any]:
        def describe_member(member: Any) -> dict[str, Any]:
            stats = self.arrays.tree_stats[member["voter"]]
            return {
                "nodes": int(self._trees.header[member["voter"], 0]["n_nodes"]),
                "accuracy": round(float(stats["right"] / stats["judged"]), 3) if stats["judged"] else None,
                "replacements": int(member["replacements"]),
                "warned": bool(member["warned"]),
            }

        return {"trees": list(map(describe_member, self.arrays.members))}

    def state(self) -> Arrays:
        states = [vfdt.state() for vfdt in self.vfdts]
        joined = {name: np.concatenate([state[name] for state in states]) for name in states[0]}
        joined["fences"] = self._leaves.fences  # The trees share them.
        return super().state() | joined | {name: getattr(self.arrays, field) for field, name in _STORED_NAMES.items()}

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        for field, name in _STORED_NAMES.items():
            getattr(self.arrays, field)[:] = arrays[name]
        headers = arrays["header"]
        lengths = {"header": np.ones(len(headers), np.int64)} | dict.fromkeys(
            ("nodes", "class_counts"), headers["n_nodes"]
        )
        parts = {
            name: np.split(arrays[name], lengths.get(name, headers["n_slots"]).cumsum())
            for name in (*Tree._fields, *SLOT_ARRAYS)
        }
        for index, vfdt in enumerate(self.vfdts):
            vfdt.restore({name: pieces[index] for name, pieces in parts.items()} | {"fences": arrays["fences"]})
        self._trees, self._leaves = stack(self.vfdts)
