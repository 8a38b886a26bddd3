"""The endpoints of a network's paths, cast to the dtypes that it accepts."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from unifiedig._inputs.background import normalize_weights
from unifiedig._ir import Array, Options
from unifiedig._networks.arrays import broadcast_baselines, format_input_name, take_rows
from unifiedig._networks.contract import Inputs, InvalidNetworkError, Key, Network, RowCopyKey
from unifiedig._networks.held_inputs import find_held_inputs
from unifiedig._networks.probe import Probe

_CAST_IDS_HINT = (
    "\nWhole numbers were passed as real numbers. If they are ids, the model must look them up with an embedding layer."
)
_HOLD_HINT = "\nIf an input must keep each row's value, as a mask must, pass None as its background."
#: The probe row is selected from this many leading rows.
_MAX_PROBE_CANDIDATES = 16


class ForwardPassError(Exception):
    """The model fails on these inputs, but may accept another interpretation of their shapes."""


class NetworkEndpoints:
    """The rows and baselines of one call. An input that is absent from `baselines` is held at each row's value."""

    def __init__(self, network: Network, rows: Inputs, user_baselines: Inputs, weights: Any, options: Options) -> None:
        self.network = network
        self.rows = dict(rows)
        self._user_rows = rows
        baselines = broadcast_baselines(user_baselines | dict.fromkeys(find_held_inputs(network, rows)), rows)
        if not baselines:
            raise ValueError(
                "Every input of X is a mask or has no background, so there is nothing to attribute to. Give a "
                "background to an input that holds features."
            )
        #: The user's inputs that keep each row's value.
        self.held = [key for key in rows if key not in baselines]
        weights = normalize_weights(weights, len(next(iter(baselines.values()))))
        self.baselines = baselines if weights.all() else take_rows(baselines, weights > 0)
        self.weights = weights[weights > 0]
        for key, part in rows.items():
            if part.dtype.kind == "f" or (len(rows) == 1 and not network.has_embedding):
                self._cast_to_float(key)
        self._resolve_integer_dtypes([key for key in self.baselines if self.rows[key].dtype.kind != "f"])
        if network.computes_masks:
            self.rows |= {RowCopyKey(key): self.rows[key] for key in self.baselines}
        try:
            self.probe = Probe(network, self._select_probe_rows(), options)
        except InvalidNetworkError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{part.shape[1:]} of {self.rows[key].dtype}" for key, part in rows.items())
            hint = _HOLD_HINT if len(baselines) > 1 else ""
            if not network.has_embedding and any(map(self._was_cast, rows)):
                hint += _CAST_IDS_HINT
            raise ForwardPassError(f"The model failed on rows of X with shape {shapes}: {error}{hint}") from error

    def _resolve_integer_dtypes(self, keys: list[Key]) -> None:
        """Cast the integer or boolean inputs `keys` to float, except those that the model requires to be discrete."""
        choices = [keys, *([key for key in keys if key != other] for other in keys), *([key] for key in keys)]
        dtype = self.network.dtype or float
        float_keys = next(
            (choice for choice in choices if choice and self._accepts_dtypes(dict.fromkeys(choice, dtype))), []
        )
        for key in keys:
            if key in float_keys:
                self._cast_to_float(key)
            else:
                self._cast_to_discrete(key)

    def _accepts_dtypes(self, dtypes: dict[Key, Any]) -> bool:
        row = take_rows(self.rows, slice(1))
        try:
            self.network.observe(row | {key: row[key].astype(dtype) for key, dtype in dtypes.items()})
        except Exception:
            return False
        return True

    def _was_cast(self, key: Key) -> bool:
        return self._user_rows[key].dtype.kind != "f" and self.rows[key].dtype.kind == "f"

    def find_integer_compatible_inputs(self, keys: Iterable[Key]) -> Inputs:
        """Return the inputs that were cast to float although the model also accepts their original dtype.

        The result is empty for a model with a single input.
        """
        cast = [key for key in keys if len(self._user_rows) > 1 and self._was_cast(key)]
        return {key: self._user_rows[key] for key in cast if self._accepts_dtypes({key: self._user_rows[key].dtype})}

    def _cast_to_float(self, key: Key) -> None:
        input_dtype = self.rows[key].dtype
        dtype = self.network.dtype or (input_dtype if input_dtype.kind == "f" else float)
        for inputs in (self.rows, self.baselines):
            if key in inputs:
                inputs[key] = inputs[key].astype(dtype, copy=False)

    def _cast_to_discrete(self, key: Key) -> None:
        if (self.baselines[key] % 1).any():
            raise ValueError(
                f"{format_input_name('X', key)} holds ids but its background holds fractions. Pass ids, such as the "
                "padding id or rows of the training data, or None to hold this input at each row's value."
            )
        dtype = self.rows[key].dtype
        self.baselines[key] = self.baselines[key].astype(dtype if dtype.kind == "b" else int)

    def _select_probe_rows(self) -> Inputs:
        """Return two rows for trial passes: a baseline, and the candidate row that is farthest from it."""
        key = next(iter(self.baselines))
        distance = np.abs(self.rows[key][:_MAX_PROBE_CANDIDATES].astype(float) - self.baselines[key][0])
        row = take_rows(self.rows, [distance.reshape(len(distance), -1).sum(axis=1).argmax()])
        # An integer baseline may be a sequence length of zero, which the model may reject.
        float_baseline = {key: part[:1] for key, part in self.baselines.items() if part.dtype.kind == "f"}
        first = take_rows(self.rows, [-1]) | float_baseline
        return {key: np.concatenate([first[key], row[key]]) for key in row}

    def compute_extremes(self, key: Key) -> tuple[Array, Array]:
        """Return two valid values for each element of the input `key`, distinct wherever rows and baselines differ."""
        endpoints = self.rows[key], self.baselines[key]
        low = np.min([part.min(axis=0) for part in endpoints], 0)
        high = np.max([part.max(axis=0) for part in endpoints], 0)
        if low.dtype.kind == "i" and (low == high).all():
            low = np.maximum(low - 1, 0)
            high = np.maximum(high, 1)
        return np.asarray(low), np.asarray(high)
