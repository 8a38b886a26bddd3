"""Plans, and their reuse by the calls of one explainer."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from unifiedig._engine.endpoints import BaselineCache
from unifiedig._engine.planner import plan_solver
from unifiedig._engine.scales import Scale, build_output_scale
from unifiedig._inputs.bound_model import BoundTableModel
from unifiedig._ir import Batch, BoundModel, Options, Outputs, Solver
from unifiedig._ir.functions.combine import chain


class Plan(NamedTuple):
    """How a batch is integrated and verified on one scale."""

    solver: Solver
    #: Set if later batches have the same function, scale and baselines.
    baseline_cache: BaselineCache | None = None


class PlanCache:
    """Creates the scales and plans of one explainer, and keeps those that do not depend on a call's arguments.

    Only a table model has the same function and baselines in every call. A network is inspected again each time.
    """

    def __init__(self, options: Options, bound_models: Iterable[BoundModel | None]) -> None:
        """`bound_models` are the model bound to its background and then, if there is one, to the replicate."""
        self.options = options
        self._table_models = [model for model in bound_models if isinstance(model, BoundTableModel)]
        self._outputs = self._table_models[0].outputs if self._table_models else None
        self._plans: dict[BoundTableModel, Plan] = {}

    @cached_property
    def _default_scale(self) -> Scale | None:
        if self._outputs is None or self.options.loss:
            return None
        return build_output_scale(self._outputs, self.options)

    def get_output_scale(self, outputs: Outputs) -> Scale:
        """Return the scale of all `outputs`."""
        return (outputs is self._outputs and self._default_scale) or build_output_scale(outputs, self.options)

    def get_plan(self, batch: Batch, scale: Scale) -> Plan:
        """Return the plan for `batch` on `scale`."""
        table_model = self._find_table_model(batch) if scale is self._default_scale else None
        if table_model is not None and table_model in self._plans:
            return self._plans[table_model]

        solver = plan_solver(chain(batch.function, scale.function), self.options)
        # An approximate solver may adapt to the rows, or call user code that can change between calls.
        if table_model is None or solver.rtol or not solver.is_thread_safe:
            return Plan(solver)
        return self._plans.setdefault(table_model, Plan(solver, BaselineCache()))

    def _find_table_model(self, batch: Batch) -> BoundTableModel | None:
        """Return the bound model whose own function and baselines `batch` has; an offset or a pairing replaces them."""
        for model in self._table_models:
            if batch.function is model.function and batch.baseline_outputs is model.baseline_outputs:
                return model
        return None
