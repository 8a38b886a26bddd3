"""Numbers that identify a model: its outputs on the baselines, or a substitute if it cannot be called on them."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np

from unifiedig._adapters.parameters import summarize_parameters
from unifiedig._binding import Binding
from unifiedig._inputs.bound_model import BoundTableModel
from unifiedig._ir import EPS32, Array, BoundModel, CallArguments, Outputs
from unifiedig._networks.text import BoundTextModel

_PROBE_TEXT = "The service was good."
#: The tolerances are relative to the largest magnitude. They allow for the summation order of another machine.
_TABLE_RTOL_EPS = 64
_MIN_TABLE_RTOL = 1e-8
_PARAMETER_RTOL = 64 * EPS32


class Fingerprint(NamedTuple):
    """The field names are part of the file format."""

    source: Literal["baselines", "text", "parameters"]
    #: The X on which a text model was called; otherwise None.
    probe: Any
    values: Array
    atol: float
    #: The names of the outputs, such as classes, if they are not just numbered, as in a booster's own file.
    labels: list[str] | None = None


def create_fingerprint(binding: Binding, model: Any) -> Fingerprint:
    """Return the first kind of fingerprint that can be computed for `model`, which `binding` explains."""
    if isinstance(binding.bound_model, BoundTableModel):
        return _compute_fingerprint(binding, model, "baselines", None)
    candidates: list[tuple[Any, Any]] = [("baselines", None)]
    if isinstance(binding.bound_model, BoundTextModel):
        candidates = [("text", [_PROBE_TEXT]), ("text", [(_PROBE_TEXT, _PROBE_TEXT)])]
    for source, probe in candidates:
        try:
            return _compute_fingerprint(binding, model, source, probe)
        except Exception:  # A scalar or a held input is no input for the model, which may reject it in any way.
            continue
    return _compute_fingerprint(binding, model, "parameters", None)


def verify_fingerprint(expected: Fingerprint, binding: Binding, model: Any) -> None:
    """Raise `ValueError` unless `model`, which `binding` explains, reproduces `expected`."""
    actual = _compute_fingerprint(binding, model, expected.source, expected.probe)
    subject = {
        "baselines": "outputs on the baselines",
        "text": "outputs on a test sentence and its baselines",
        "parameters": "parameter means",
    }[expected.source]
    if actual.values.shape != expected.values.shape:
        problem = f"its {subject} have shape {actual.values.shape}, not {expected.values.shape}"
    elif actual.labels and expected.labels and actual.labels != expected.labels:
        problem = f"its outputs are named {actual.labels!r:.100}, not {expected.labels!r:.100}"
    elif not np.allclose(actual.values, expected.values, 0, max(actual.atol, expected.atol), equal_nan=True):
        problem = f"its {subject} differ by up to {np.nanmax(np.abs(actual.values - expected.values)):.3g}"
    else:
        return
    raise ValueError(
        f"model is not the model that the explainer was saved with: {problem}. Pass that model, or create and save a "
        "new explainer for this one."
    )


def _compute_fingerprint(binding: Binding, model: Any, source: Any, probe: Any) -> Fingerprint:
    bound_model = binding.bound_model
    outputs = None
    if source == "parameters":
        values = summarize_parameters(model)
        rtol = _PARAMETER_RTOL
    elif isinstance(bound_model, BoundTableModel):
        values = bound_model.baseline_outputs[0]
        outputs = bound_model.outputs
        assert outputs is not None
        rtol = max(_TABLE_RTOL_EPS * outputs.eps, _MIN_TABLE_RTOL)
    else:
        values, outputs = _predict_rows(
            bound_model, binding.background.rows if probe is None else probe, source == "text"
        )
        rtol = outputs.eps**0.5
    atol = rtol * np.abs(values[np.isfinite(values)]).max(initial=0)
    labels = list(map(str, (outputs and outputs.labels) or ()))
    is_numbered = labels == list(map(str, range(len(labels))))
    return Fingerprint(source, probe, values, float(atol), None if is_numbered else labels)


def _predict_rows(bound_model: BoundModel, X: Any, includes_baselines: bool) -> tuple[Array, Outputs]:
    """Return a network's raw outputs (rows, outputs), followed by those of the baselines if `includes_baselines`."""
    with warnings.catch_warnings(action="ignore"):
        request = bound_model.create_request(X, CallArguments())
        row_outputs = np.empty((request.n_rows, request.outputs.output_count))
        baseline_outputs: list[Array] = []
        for batch in request.iter_batches():
            row_outputs[batch.paths.row_ids] = batch.predict()
            if includes_baselines:
                baseline_outputs.extend(batch.baseline_outputs)
    return np.concatenate([row_outputs, *baseline_outputs]), request.outputs
