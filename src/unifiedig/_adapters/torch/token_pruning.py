"""Restricts the position-wise layers after a transformer's last attention call to the tokens that its head reads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

#: The costly operations that map each token's vector separately.
_POSITION_WISE_OPERATIONS = functional.linear, functional.gelu, functional.silu
#: The rank of (rows, tokens, channels).
_TOKEN_RANK = 3


def is_position_wise(func: Callable[..., Any], args: Any) -> bool:
    """Return whether ``func(*args)`` is a costly position-wise operation on (rows, tokens, channels)."""
    return func in _POSITION_WISE_OPERATIONS and bool(args) and args[0].ndim == _TOKEN_RANK


class TokenPruning(TorchFunctionMode):
    """Computes position-wise operations only at `positions`, and returns zeros for the other tokens.

    The caller must have verified that no other token reaches the output once `is_active` returns True.

    Parameters
    ----------
    positions : (rows, k)
        Distinct token indices for each row.
    token_count
        Tensors with another number of tokens are not pruned.
    is_active
        Whether the pass has finished its last attention call.
    """

    def __init__(self, positions: torch.Tensor, token_count: int, is_active: Callable[[], bool]) -> None:
        super().__init__()
        self._positions = positions
        self._token_count = token_count
        self._is_active = is_active

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        row_count = len(self._positions)
        has_all_tokens = is_position_wise(func, args) and args[0].shape[:2] == (row_count, self._token_count)
        if not (has_all_tokens and self._is_active()):
            return func(*args, **kwargs)

        states = args[0]
        indices = self._positions.to(states.device)[..., None]
        selected = func(states.gather(1, indices.expand(-1, -1, states.shape[2])), *args[1:], **kwargs)
        result = selected.new_zeros(row_count, self._token_count, selected.shape[2])
        return result.scatter_(1, indices.expand_as(selected), selected)
