"""The fixed start of a prompt is the same at every quadrature node, so a causal model can read it once."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from unifiedig._adapters.transformers.head import Head, Tensors
from unifiedig._adapters.transformers.vocabulary import compute_logits
from unifiedig._ir import Array
from unifiedig._networks.text import EncodedText
from unifiedig._networks.tokens import INPUT_IDS

#: A shorter prefix saves less time than its cache costs.
_MIN_PREFIX_LENGTH = 8
#: The logits with and without the cache must agree in this fraction of their digits.
_DIGIT_FRACTION = 2 / 3


class PrefixCache(NamedTuple):
    """The keys and values of the first `length` tokens, for one sample."""

    length: int
    cache: Any

    def replace_prefix(self, arguments: Tensors) -> Tensors:
        """Return the model's arguments with a copy of the cache in place of the first `length` ids."""
        ids = arguments[INPUT_IDS]
        cache = deepcopy(self.cache)
        cache.batch_repeat_interleave(len(ids))
        return arguments | {INPUT_IDS: ids[:, self.length :], "cache": cache, "use_cache": True}


class PrefixCaches:
    """The caches of one call. Each is used only after it has reproduced the model's logits on a whole text.

    That rules out bidirectional attention and virtual tokens, however the model is configured to have them.
    """

    def __init__(self, head: Head) -> None:
        self._head = head
        self._caches: dict[tuple[bytes, int], PrefixCache | None] = {}

    def get_cache(self, encoded: EncodedText, token_count: int) -> PrefixCache | None:
        """Return the cache of the leading fixed tokens of `encoded`, for passes over `token_count` tokens, or None."""
        ids = encoded.inputs[INPUT_IDS]
        length = int(encoded.is_fixed.argmin())
        if length < _MIN_PREFIX_LENGTH:
            return None
        # Some position encodings change once a text is longer than a power of two.
        key = ids[:length].tobytes(), (token_count - 1).bit_length()
        if key not in self._caches:
            self._caches[key] = self._create_cache(np.pad(ids, (0, token_count - len(ids)), "edge"), length)
        return self._caches[key]

    def _create_cache(self, ids: Array, length: int) -> PrefixCache | None:
        verified = []

        def compare_logits(module: nn.Module, **inputs: Any) -> torch.Tensor:
            arguments = inputs | {"attention_mask": torch.ones_like(inputs[INPUT_IDS]), "use_cache": False}
            expected = compute_logits(module, arguments, [-1])
            prefix = _read_prefix(module, inputs | {INPUT_IDS: inputs[INPUT_IDS][:, :length]})
            if prefix is not None:
                actual = compute_logits(module, prefix.replace_prefix(arguments), [-1])
                rtol = max(
                    torch.finfo(weight.dtype).eps for weight in module.parameters() if weight.is_floating_point()
                )
                if (actual - expected).norm() <= rtol**_DIGIT_FRACTION * expected.norm():
                    verified.append(prefix)
            return expected

        try:
            self._head.evaluate_row(compare_logits, {INPUT_IDS: ids})
        except Exception:  # The model does not take a cache. Any other failure recurs in the pass without one.
            return None
        return verified[0] if verified else None


def _read_prefix(module: nn.Module, inputs: Tensors) -> PrefixCache | None:
    """Return None for recurrent and windowed layers, which overwrite their states so that no gradient can pass."""
    ids = inputs[INPUT_IDS]
    cache = module(**inputs, attention_mask=torch.ones_like(ids), use_cache=True).get("cache")
    layer_types = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
    is_plain = type(cache).__name__ == "DynamicCache" and layer_types == {"DynamicLayer"}
    return PrefixCache(ids.shape[1], cache) if is_plain else None
