"""Keeps a model's compiled functions between calls, for as long as the model is unchanged."""

from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any

import numpy as np

from unifiedig._networks.compiled.compiler import LayerOutputs, ModelSnapshot
from unifiedig._networks.contract import Inputs


class CompilationCache:
    """Compilation freezes closure variables, so each call validates a fingerprint of the model."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._results: dict[Any, Any] = {}
        self._fingerprint: tuple[Inputs, Sequence[Any]] | None = None

    def clear_if_outdated(self, snapshot: ModelSnapshot) -> None:
        with self._lock:
            if self._fingerprint and not _match_fingerprint(snapshot, *self._fingerprint):
                self._results = {}
                self._fingerprint = None

    def record_fingerprint(self, snapshot: ModelSnapshot, inputs: Inputs) -> None:
        if self._fingerprint is None:
            self._fingerprint = inputs, snapshot.compute_fingerprint(snapshot, inputs)

    def get_compiled[Result](
        self,
        method: Callable[..., Result],
        snapshot: ModelSnapshot,
        inputs: Inputs,
        replacements: LayerOutputs,
        *extra_args: Any,
    ) -> Result:
        """Return the result of a `Compiler` method, which is called once for each set of shapes and dtypes."""
        layouts = [
            (key, *array.shape, _get_numpy_dtype(array))
            for arrays in (inputs, replacements)
            for key, array in arrays.items()
        ]
        extra_keys = [getattr(argument, "shape", argument) for argument in extra_args]
        signature = method.__name__, len(inputs), *layouts, *extra_keys
        with self._lock:
            if signature not in self._results:
                self._results[signature] = method(snapshot, inputs, replacements, *extra_args)
            return self._results[signature]


def _match_fingerprint(snapshot: ModelSnapshot, inputs: Inputs, expected: Sequence[Any]) -> bool:
    try:
        pairs = zip(expected, snapshot.compute_fingerprint(snapshot, inputs), strict=True)
        return all(old is new or _is_identical(old, new) for old, new in pairs)
    except Exception:  # The model now takes other inputs, or has other parts.
        return False


def _is_identical(old: Any, new: Any) -> bool:
    if not hasattr(old, "shape"):
        return bool(old == new)
    return old.shape == new.shape and np.asarray(old).tobytes() == np.asarray(new).tobytes()


def _get_numpy_dtype(array: Any) -> np.dtype:
    return np.dtype(getattr(array.dtype, "as_numpy_dtype", array.dtype))
