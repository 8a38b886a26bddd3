"""Compiles kernels ahead of the first request."""

import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec

from unifiedig._binding import Binding
from unifiedig._inputs.bound_model import BoundTableModel
from unifiedig._ir import Differentiable, Function
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import get_leaves, map_input_stages
from unifiedig._solvers.trees.forest import Forest
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees

#: Each has a function in `workloads`. The kernels of oblivious trees are a further group, for CatBoost only.
_GENERAL_GROUPS = frozenset({"shared", "tree", "smooth", "opaque"})


def compile_kernels() -> None:
    """Compile every kernel and write it to Numba's cache, so that no later call or process has to compile it.

    Call this while building an image. Kernels that are already in the cache are only loaded. ``NUMBA_CACHE_DIR``
    sets the location, which may be read-only afterwards.
    """
    _run_workloads(_GENERAL_GROUPS | ({"oblivious_tree"} if find_spec("catboost") else set()))


def compile_model_kernels(binding: Binding) -> None:
    """Compile or load the kernels that any request to `binding` may need."""
    _run_workloads(_select_groups(binding))


def _select_groups(binding: Binding) -> frozenset[str]:
    bound_model = binding.bound_model
    options = binding.options
    all_groups = _GENERAL_GROUPS | ({"oblivious_tree"} if "catboost" in sys.modules else set())
    if options.fallback or (isinstance(bound_model, BoundTableModel) and bound_model.opaque_steps_binding):
        return all_groups
    if not isinstance(bound_model, BoundTableModel):
        return frozenset({"shared", "smooth"})
    if isinstance(bound_model.function, Affine) and options.output_scale == "auto" and not options.loss:
        return frozenset({"shared"})

    groups = {"shared"}

    def add_stage_groups(stage: Function, _: slice) -> Function:
        if isinstance(stage, Forest):
            groups.add("tree")
        elif isinstance(stage, ObliviousTrees):
            groups.update(("tree", "oblivious_tree"))
        else:
            is_smooth = all(isinstance(leaf, Differentiable) for leaf in get_leaves(stage))
            groups.update(["smooth"] if is_smooth else all_groups)
        return stage

    map_input_stages(bound_model.function, add_stage_groups)
    return frozenset(groups)


def _run_workloads(groups: Iterable[str]) -> None:
    workloads = import_module("unifiedig._serving.workloads")  # Importing scikit-learn's estimators is slow.
    with warnings.catch_warnings(action="ignore"):
        for group in sorted(groups):
            getattr(workloads, f"compile_{group}_kernels")()
