"""Convert a step function for the packet kernels, if they support it and are expected to be faster."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from unifiedig._ir import Array, StepFunction
from unifiedig._ir.memory import STATE_ELEMENTS
from unifiedig._solvers.trees.forest import Forest
from unifiedig._solvers.trees.linked.packets.crossings import MAX_TEST_COUNT, PACKET_SIZE, Crossings, Endpoints
from unifiedig._solvers.trees.linked.packets.events import MAX_OUTPUT_COUNT, EventSums
from unifiedig._solvers.trees.linked.packets.forest import FOREST_PLAYER_CODES, allocate_forest_workspace, sum_forest
from unifiedig._solvers.trees.linked.packets.oblivious import (
    MAX_COMBINATION_SIZE,
    MAX_INPUT_BITS,
    OBLIVIOUS_PLAYER_CODES,
    allocate_oblivious_workspace,
    build_oblivious_model,
    sum_oblivious_trees,
)
from unifiedig._solvers.trees.linked.packets.preorder import build_preorder_forest
from unifiedig._solvers.trees.linked.packets.splits import SplitTable
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees

#: The time that a path takes in a packet, in units of one split of a forest: for each test, for each test and output,
#: for each column, and for each condition of a split.
_TEST_TIME = 1.0
_TEST_OUTPUT_TIME = 0.6
_COLUMN_TIME = 8.0
_CONDITION_TIME = 0.02
#: The general solver's time in the same units, for each of `Forest.cost` splits: without ties, and with a typical tie.
_GENERAL_TIME = 6.0
_GENERAL_TIED_TIME = 12.0
#: Its further time for each path, whatever the forest.
_GENERAL_PATH_TIME = 500.0
#: The capacity for a path's terms, per tree and leaf output. A path with more is left to the general solver.
_TERMS_PER_TREE = 24

#: Fills the `Crossings` and `EventSums` of the packet that starts at a path index.
type PacketKernel = Callable[[SplitTable, Endpoints, int, Crossings, EventSums], None]


class PacketModel(NamedTuple):
    #: Returns the kernel, bound to the trees and to a new workspace.
    create_kernel: Callable[[], PacketKernel]
    splits: SplitTable
    player_codes: Array  # as in `Crossings`
    bias: Array
    categorical: Array  # (columns,)
    has_single_split: Array  # (columns,)
    max_term_count: int


#: A loss plans a solver for every call, so each conversion is kept for as long as its step function.
_MODELS = WeakKeyDictionary[StepFunction, PacketModel | None]()


def get_packet_model(step: StepFunction) -> PacketModel | None:
    if not isinstance(step, Forest | ObliviousTrees):
        return None
    if step not in _MODELS:
        model = _convert_forest(step) if isinstance(step, Forest) else _convert_oblivious_trees(step)
        _MODELS[step] = (
            model if model and _is_within_buffer_limits(len(model.splits.threshold), step.n_outputs) else None
        )
    return _MODELS[step]


def _is_within_buffer_limits(test_count: int, output_count: int) -> bool:
    amount_count = test_count * PACKET_SIZE * output_count
    return test_count <= MAX_TEST_COUNT and output_count <= MAX_OUTPUT_COUNT and amount_count <= STATE_ELEMENTS


def _convert_forest(forest: Forest) -> PacketModel | None:
    split_count = np.count_nonzero(forest.left >= 0)
    if not 0 < split_count <= _GENERAL_TIED_TIME * forest.cost:
        return None
    preorder_forest, splits = build_preorder_forest(forest)
    model = _build_model(
        forest,
        lambda: partial(sum_forest, preorder_forest, allocate_forest_workspace(preorder_forest)),
        splits,
        FOREST_PLAYER_CODES,
        len(forest.roots),
    )
    is_switching = (model.categorical | model.has_single_split)[splits.columns["index"]]
    has_ties = len(np.unique(splits.columns["feature"][is_switching])) > 1
    test_time = _TEST_TIME + _TEST_OUTPUT_TIME * forest.n_outputs
    packet_time = split_count + test_time * len(splits.threshold) + _COLUMN_TIME * len(splits.columns)
    packet_time += _CONDITION_TIME * (len(preorder_forest.conditions) + splits.condition_count)
    general_time = _GENERAL_PATH_TIME + (_GENERAL_TIED_TIME if has_ties else _GENERAL_TIME) * forest.cost
    return model if packet_time <= general_time else None


def _convert_oblivious_trees(trees: ObliviousTrees) -> PacketModel | None:
    packed = trees._packed
    max_combination_size = packed.statistics.combinations["size"].max(initial=0)
    max_bit = max(packed.slots["bit"].max(initial=0), packed.trees["leaf_bits"].max(initial=0))
    if max_combination_size > MAX_COMBINATION_SIZE or not 0 < max_bit < 1 << MAX_INPUT_BITS:
        return None
    model, splits = build_oblivious_model(trees)
    return _build_model(
        trees,
        lambda: partial(sum_oblivious_trees, model, allocate_oblivious_workspace(model)),
        splits,
        OBLIVIOUS_PLAYER_CODES,
        len(trees.depths),
    )


def _build_model(
    step: Forest | ObliviousTrees,
    create_kernel: Callable[[], PacketKernel],
    splits: SplitTable,
    player_codes: Array,
    tree_count: int,
) -> PacketModel:
    categorical = np.zeros(step.n_inputs, bool) if step.categorical is None else step.categorical.copy()
    categorical[splits.columns["index"][splits.columns["category_count"] > 0]] = True
    max_term_count = _TERMS_PER_TREE * tree_count * step.value.shape[1]
    bias = np.array(step.bias, float)
    return PacketModel(
        create_kernel, splits, player_codes, bias, categorical, step.find_single_split_columns(), max_term_count
    )
