"""A torch network that can be attributed at an image model's last feature map, or at gates on its patches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from unifiedig._adapters.torch.feature_maps import ImageTrace, is_library_model
from unifiedig._adapters.torch.model_call import freeze_weights
from unifiedig._adapters.torch.network import TorchNetwork
from unifiedig._adapters.torch.passes import Interceptor, enable_grad
from unifiedig._adapters.torch.patch_gates import GatedAttention, gate_patches
from unifiedig._networks.contract import (
    IMAGE_KEY,
    PATCH_GATES_KEY,
    FeatureGrid,
    Inputs,
    InvalidNetworkError,
    Key,
    NetworkTraits,
)
from unifiedig._networks.output_selection import SelectedOutput

#: With frozen weights, a gated pass keeps about a third of the elements that it allocates for its backward pass.
_GATED_BATCH_FACTOR = 3


class TorchImageNetwork(TorchNetwork):
    """It behaves as `TorchNetwork` unless `prepare_heat_map` is called."""

    _gated_attention: GatedAttention | None = None
    _image_key: Key = None

    def require_heat_map_support(self) -> None:
        if self._options.attribute_after is None and not is_library_model(self._function.module):
            raise ValueError(
                "background is None, which only a timm, torchvision or transformers image model allows. Pass a "
                "background, such as 0 or rows of the training data. For a heat map of another image model, pass "
                "attribute_after with the name of the layer that returns its last feature map."
            )

    def prepare_heat_map(self, row: Inputs, image_key: Key) -> FeatureGrid:
        with enable_grad():
            trace, outputs = self._trace_pass(row, image_key)
            if self._options.attribute_after is not None:
                return trace.get_layer_grid(self._passes.hooked.layers[0], self._options.attribute_after)
            grid, self._gated_attention = trace.select_grid(outputs)

        self._image_key = image_key
        if grid.layer is not None:
            self._options = replace(self._options, attribute_after=grid.layer)
            self._set_modules(self._modules.members)
        return grid

    def _trace_pass(self, row: Inputs, image_key: Key) -> tuple[ImageTrace, torch.Tensor]:
        """Return the trace and the outputs of a pass on `row` that is differentiable in its image."""
        assert self._function.module is not None
        modules = self._modules
        tensors = modules.cast_inputs(row)
        image = tensors[image_key].to(modules.dtype or torch.get_default_dtype()).requires_grad_()
        trace = ImageTrace(self._function.module, image)
        try:
            with modules.evaluation_context(), Interceptor(modules.rewriter), trace.record_pass():
                return trace, self._call(tensors | {image_key: image.clone()}).tensor
        except InvalidNetworkError:
            raise
        except Exception as error:
            raise ValueError(
                f"The model failed on an image of X with shape {tuple(image.shape[1:])}; expected (channels, "
                f"height, width) in the model's input format: {error}"
            ) from error
        finally:
            modules.rewriter.detach_attributes()

    def measure_traits(self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]) -> NetworkTraits:
        traits = super().measure_traits(inputs, moving, replacements)
        if self._gated_attention is None or self._modules.device.type != "cpu":
            return traits
        return replace(traits, batch_size=_GATED_BATCH_FACTOR * traits.batch_size)

    def _call(self, inputs: Inputs) -> SelectedOutput:
        if self._gated_attention is None:
            return self._function(inputs)
        inputs = dict(inputs)
        log_gates = inputs.pop(PATCH_GATES_KEY, None)
        if self._image_key is None:
            inputs = {None: inputs[IMAGE_KEY]}
        if log_gates is None or not (log_gates.requires_grad or log_gates.any()):
            return self._function(inputs)
        with freeze_weights(self._modules.members), gate_patches(self._gated_attention, log_gates):
            return self._function(inputs)
