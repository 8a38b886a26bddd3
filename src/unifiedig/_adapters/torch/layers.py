"""Reading and replacing the outputs of a torch module's layers."""

from collections.abc import Iterable
from itertools import chain
from threading import get_ident
from typing import Any

import torch
from torch import nn

from unifiedig._adapters.torch.device import to_numpy
from unifiedig._ir.errors import format_names
from unifiedig._networks.contract import InvalidNetworkError, LayerOutput


class StopForwardPass(Exception):
    """Ends a pass whose remaining layers are not needed."""


class LayerOutputHook:
    """Forward hook that records or replaces layer outputs in one pass. It ignores calls on other threads.

    Parameters
    ----------
    is_embedding : bool
        Whether the hooked layers are embeddings.
    replacements : dict, optional
        Replacement outputs by call index. If None, the outputs are recorded instead.
    stop : int, optional
        Raise `StopForwardPass` after this many calls.
    """

    def __init__(
        self, is_embedding: bool, replacements: dict[int, torch.Tensor] | None = None, stop: int | None = None
    ) -> None:
        self._is_embedding = is_embedding
        self.replacements = replacements or {}
        self._is_recording = replacements is None
        self._stop = stop
        self._call_count = 0
        self._thread = get_ident()
        self.seen: list[LayerOutput] = []

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if get_ident() != self._thread:
            return None
        result = output[0] if isinstance(output, tuple) else output
        if not isinstance(result, torch.Tensor):
            raise InvalidNetworkError(
                f"attribute_after names a layer that returns a {type(result).__name__}; name one that returns a tensor."
            )
        ids = next(chain(args, kwargs.values()), None) if self._is_embedding else None
        if self._is_embedding and not isinstance(ids, torch.Tensor):
            return None  # A positional embedding may be called with a shape instead of ids.
        is_bag = self._is_embedding and isinstance(layer, nn.EmbeddingBag)
        if is_bag and len(args) + len(kwargs) > 1:
            raise InvalidNetworkError(
                "An EmbeddingBag with offsets or weights has no value per id; name it in attribute_after."
            )
        values = layer.weight[ids].detach() if is_bag else result
        if self._is_recording:
            self.seen.append(LayerOutput(to_numpy(values.clone()), None if ids is None else to_numpy(ids.clone())))
        replacement = self.replacements.get(self._call_count)
        self._call_count += 1
        if self._call_count == self._stop:
            raise StopForwardPass
        if replacement is None:
            return None
        replacement = replacement.reshape(values.shape).to(values, copy=True)
        replacement = _pool_embeddings(layer, ids, replacement) if is_bag else replacement
        return (replacement, *output[1:]) if isinstance(output, tuple) else replacement


def _pool_embeddings(bag: nn.EmbeddingBag, ids: Any, vectors: torch.Tensor) -> torch.Tensor:
    is_token = (ids != (-1 if bag.padding_idx is None else bag.padding_idx)).to(vectors)[..., None]
    return (vectors * is_token).sum(1) / (is_token.sum(1).clamp(min=1) if bag.mode == "mean" else 1)


def find_embedding_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the modules that map ids to vectors. A peft adapter replaces the table that it wraps."""
    modules = list(modules)
    adapters = [module for module in modules if _is_embedding_adapter(module)]
    wrapped = {inner for adapter in adapters for inner in adapter.modules() if inner is not adapter}
    return [
        module for module in modules if module not in wrapped and (module in adapters or _is_embedding_table(module))
    ]


def _is_embedding_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or (isinstance(module, nn.EmbeddingBag) and module.mode != "max")


def _is_embedding_adapter(module: Any) -> bool:
    return hasattr(type(module), "get_base_layer") and isinstance(module.get_base_layer(), nn.Embedding)


def get_named_layer(model: nn.Module | None, name: str) -> nn.Module:
    if model is None:
        raise ValueError(
            "attribute_after names a layer, but this TorchModel is a function without named layers. Pass the module "
            "as fn, and what the function does to its result as output."
        )
    layers = {key: module for key, module in model.named_modules(remove_duplicate=False) if key}
    if name not in layers:
        layer_names = format_names(sorted(layers, key=lambda key: key.count(".")))
        raise ValueError(
            f"attribute_after={name!r} is not in the model's named_modules(), which include {layer_names}."
        )
    return layers[name]
