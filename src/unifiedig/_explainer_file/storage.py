"""Converts a binding to and from the content of an archive.

Options are stored by name, and only if they differ from their defaults, so a new option needs no change here.
"""

from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from unifiedig._archive import FilePath, UnsupportedFeatureError, read_archive, write_archive
from unifiedig._binding import Background, Binding
from unifiedig._engine.baseline_selection.selection import Selection
from unifiedig._explainer_file.fingerprint import Fingerprint, create_fingerprint, verify_fingerprint
from unifiedig._inputs.bound_model import BoundTableModel
from unifiedig._ir import Array, Options

_KIND = "explainer"
_KEYS = frozenset({"options", "rows", "weights", "selection", "fingerprint", "direction"})
_STORED_SPARSE_FORMATS = "csr", "csc", "coo"


class _Content(NamedTuple):
    options: Options
    rows: Any
    weights: Array | None
    selection: Selection | None
    fingerprint: Fingerprint
    direction: str | None


def save_binding(binding: Binding, path: FilePath, direction: str | None = None) -> None:
    """Write everything but the model to `path`. `direction` is that of a `LossExplainer`."""
    model, rows, weights, options, selection = binding.get_state()
    is_table = isinstance(binding.bound_model, BoundTableModel)
    option_values = ((field, getattr(options, field.name)) for field in fields(options))
    content = {
        "options": {field.name: value for field, value in option_values if not _is_default(value, field.default)},
        "rows": _to_storable(rows, is_table),
        "weights": weights,
        "fingerprint": create_fingerprint(binding, model)._asdict(),
    }
    if selection is not None:
        content["selection"] = {
            "error": selection.background.error,
            "error_factor": selection.error_factor,
            "replicate_rows": _to_storable(selection.replicate_background.rows, is_table),
            "replicate_weights": selection.replicate_background.weights,
        }
    if direction is not None:
        content["direction"] = direction
    write_archive(path, _KIND, content)


def load_binding(path: FilePath, model: Any) -> tuple[Binding, str | None]:
    """Return the binding of `model` to the baselines at `path`, and the direction if it is a `LossExplainer`'s."""
    content = read_archive(path, _KIND, _parse_content)
    try:
        binding = Binding(model, content.rows, content.weights, content.options, content.selection)
    except ValueError as error:
        error.add_note("The background and the options come from the file; pass the model that it was saved with.")
        raise
    verify_fingerprint(content.fingerprint, binding, model)
    return binding, content.direction


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _to_storable(rows: Any, is_table: bool) -> Any:
    """Replace the containers that have no codec with ones that are read identically."""
    if isinstance(rows, tuple) and hasattr(rows, "_asdict"):
        rows = rows._asdict() if is_table else tuple(rows)
    if isinstance(rows, dict):
        return {key: _to_storable(part, is_table) for key, part in rows.items()}
    if type(rows) in (list, tuple):
        return type(rows)(_to_storable(part, is_table) for part in rows)
    if sparse.issparse(rows):
        return rows if rows.format in _STORED_SPARSE_FORMATS else rows.tocsr()
    if isinstance(rows, np.ndarray) and not isinstance(rows, np.ma.MaskedArray):
        return np.asarray(rows, object if rows.dtype.kind == "T" else None)
    return rows


def _parse_content(content: dict[str, Any]) -> _Content:
    if unknown_keys := content.keys() - _KEYS:
        raise UnsupportedFeatureError(f"the fields {sorted(unknown_keys)}")
    if unknown_options := content["options"].keys() - {field.name for field in fields(Options)}:
        raise UnsupportedFeatureError(f"the options {sorted(unknown_options)}")
    options = Options(**content["options"])
    direction = content.get("direction")
    if direction not in (("loss_change", "loss_reduction") if options.loss else (None,)):
        raise ValueError(f"its direction is {direction!r} and its loss {options.loss!r}")

    rows, weights = content["rows"], content["weights"]
    selection = None
    if stored := content.get("selection"):
        replicate = Background(stored["replicate_rows"], stored["replicate_weights"], stored["error"])
        selection = Selection(Background(rows, weights, stored["error"]), replicate, stored["error_factor"])
    return _Content(options, rows, weights, selection, Fingerprint(**content["fingerprint"]), direction)
