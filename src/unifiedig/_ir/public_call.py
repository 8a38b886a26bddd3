"""The comparison of a translation's outputs with a prediction method of the user's model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from unifiedig._ir.arrays import Array


@dataclass(frozen=True)
class PublicCall:
    """A prediction method of the user's model as a whole, as the user calls it."""

    name: str
    #: Takes rows in the user's own container and dtypes.
    call: Callable[[Any], Any]
    #: From the raw outputs (n, outputs.output_count) to what `call` must return.
    link: Callable[[Array], Array]
    #: The tolerance is relative to the largest output, or to this if it is larger.
    min_magnitude: float = 0.0

    def measure_mismatch(self, rows: Any, raw: Array, eps: float) -> float | None:
        """Return the largest difference between ``call(rows)`` and ``link(raw)``.

        It is 0 if they agree within the tolerance for the machine epsilon `eps`, and None if their sizes differ.
        """
        expected = np.asarray(self.call(rows))
        actual = self.link(raw)
        if actual.size != expected.size:
            return None
        expected = expected.reshape(actual.shape)
        if expected.dtype.kind == "f":
            eps = max(eps, float(np.finfo(expected.dtype).eps))
        # Half the digits is far above rounding, and far below the effect of a wrong column or link.
        tolerance = eps**0.5 * np.abs(expected[np.isfinite(expected)]).max(initial=self.min_magnitude)
        is_close = np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        return float(np.abs(actual[~is_close] - expected[~is_close]).max(initial=0))
