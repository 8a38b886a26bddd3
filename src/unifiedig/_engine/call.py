"""A call of `Explainer`, with its target resolved to an output scale."""

from dataclasses import replace

from unifiedig._engine.baseline_selection.replicate import ReplicateRequest
from unifiedig._engine.executor import OutputSpec, explain_request
from unifiedig._engine.plans import PlanCache
from unifiedig._engine.targets import Targets
from unifiedig._explanation import ExplanationRecord
from unifiedig._ir import CallArguments, Request


class ExplanationCall:
    """The `request` to explain, and the `output_spec` that `arguments.target` and `arguments.versus` select."""

    def __init__(
        self, request: Request, replicate: ReplicateRequest | None, arguments: CallArguments, plans: PlanCache
    ) -> None:
        self.request = request
        self.options = options = plans.options
        self._plans = plans
        self.replicate = replicate
        self._targets: Targets | None = None
        if arguments.target is None:
            arguments = arguments._replace(target=getattr(request, "default_target", None))
        if arguments.target is None or request.outputs.resolved:
            self.output_spec = OutputSpec(plans.get_output_scale(request.outputs))
            return

        targets = self._targets = Targets(request, options, arguments.target, arguments.versus)
        self.request = targets.request
        self.output_spec = OutputSpec(targets.scale, targets.build_batch_scale if targets.needs_predictions else None)
        if replicate is not None:
            replicate_targets = Targets(replicate.request, options, arguments.target, arguments.versus)
            self.replicate = replicate._replace(request=replicate_targets.request)

    def explain(self) -> ExplanationRecord:
        """Compute and verify the attributions."""
        record, variant_ids = explain_request(self.request, self.output_spec, self._plans, self.replicate)
        if self._targets is None:
            return record
        output_names = self._targets.get_output_names(variant_ids)
        return replace(record, output_names=output_names, has_row_targets=not self._targets.is_shared)
