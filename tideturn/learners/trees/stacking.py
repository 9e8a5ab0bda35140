"""Many Hoeffding trees in one set of arrays, so that one kernel can step through them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.compiling import inline_kernel
from tideturn.learners.trees.hoeffding import Tree
from tideturn.learners.trees.leaves import SLOT_ARRAYS, Leaves
from tideturn.learners.trees.vfdt import VFDT


def stack(vfdts: Sequence[VFDT]) -> tuple[Tree, Leaves]:
    """Their arrays with a leading axis for the tree. The trees are left holding views of them."""
    trees = Tree(*map(_padded_stack, zip(*(vfdt.tree for vfdt in vfdts), strict=True)))
    slots: dict[str, Any] = {
        name: _padded_stack([getattr(vfdt.leaves, name) for vfdt in vfdts]) for name in SLOT_ARRAYS
    }
    leaves = vfdts[0].leaves._replace(**slots)
    for index, vfdt in enumerate(vfdts):
        vfdt.tree = Tree(*(array[index] for array in trees))
        vfdt.leaves = leaves._replace(**{name: array[index] for name, array in slots.items()})
    return trees, leaves


def _padded_stack(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    stacked = np.zeros((len(arrays), *max(array.shape for array in arrays)), arrays[0].dtype)
    for place, array in zip(stacked, arrays, strict=True):
        place[: len(array)] = array
    return stacked


@inline_kernel
def tree_at(trees: Tree, index: int) -> Tree:
    return Tree(trees.header[index], trees.nodes[index], trees.class_counts[index], trees.owners[index])


@inline_kernel
def leaves_at(leaves: Leaves, index: int) -> Leaves:
    return Leaves(
        leaves.numeric[index],
        leaves.pooled[index],
        leaves.categorical[index],
        leaves.classes[index],
        leaves.fences,
        leaves.numeric_features,
        leaves.categorical_features,
        leaves.value_rows,
        leaves.row,
        leaves.scores,
        leaves.thresholds,
        leaves.pooled_weight,
    )
