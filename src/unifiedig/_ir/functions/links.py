"""Inverse links, which map a regressor's prediction to its raw score."""

import numpy as np
from scipy.special import logit

from unifiedig._ir import Array, Function, StepFunction
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.combine import Concat, get_stages
from unifiedig._ir.functions.elementwise import EXP, SIGMOID, SOFTPLUS, Elementwise, ScalarFunction

SIGNED_SQUARE = ScalarFunction("signed square", lambda x: x * np.abs(x), lambda x, y: 2 * np.abs(x), length_scale=0.0)


def _invert_signed_square(y: Array) -> Array:
    return np.sign(y) * np.sqrt(np.abs(y))


def _invert_softplus(y: Array) -> Array:
    return y + np.log(-np.expm1(-y))


_INVERSES = {EXP: np.log, SIGMOID: logit, SOFTPLUS: _invert_softplus, SIGNED_SQUARE: _invert_signed_square}


class _InverseLink(Elementwise):
    """Inverts a link in the library's predictions. `chain` cancels it against the link that precedes it."""

    def __init__(self, link: ScalarFunction, column_count: int) -> None:
        self._link = link
        super().__init__(
            ScalarFunction(f"inverse {link.name}", _INVERSES[link], lambda y, x: 1 / link.derivative(x, y)),
            column_count,
        )

    def is_inverse_of(self, earlier: Function) -> bool:
        return isinstance(earlier, Elementwise) and earlier.scalar_function is self._link


def build_link_inverse(function: Function) -> Function | None:
    """Return the map from the outputs of `function` to its raw scores, or None if its link may not be invertible."""
    last = get_stages(function)[-1]
    if isinstance(last, Elementwise) and last.scalar_function in _INVERSES:
        return _InverseLink(last.scalar_function, last.n_outputs)
    if isinstance(last, Concat):
        has_no_link = all(isinstance(build_link_inverse(part), Identity) for part in last.parts)
    else:
        has_no_link = isinstance(last, Affine) or (isinstance(last, StepFunction) and last.is_exact)
    return Identity(function.n_outputs) if has_no_link else None
