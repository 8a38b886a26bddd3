"""Adapter that runs torch modules and functions without translating them."""

from dataclasses import replace

import torch
from torch import nn

from unifiedig._adapters.torch.image_network import TorchImageNetwork
from unifiedig._adapters.torch.model_call import prepare_model
from unifiedig._ir import AdapterContext
from unifiedig._networks.heat_maps import ImageCapableModel
from unifiedig._networks.tensors import NetworkModel
from unifiedig._wrappers import TorchModel


def translate(model: nn.Module | torch.export.ExportedProgram | TorchModel, context: AdapterContext) -> NetworkModel:
    wrapper = model if isinstance(model, TorchModel) else TorchModel(model)
    if isinstance(wrapper.fn, torch.export.ExportedProgram):
        wrapper = replace(wrapper, fn=wrapper.fn.module())
    return ImageCapableModel(lambda: TorchImageNetwork(prepare_model(wrapper), context.options))


ADAPTERS = {"ExportedProgram": translate, "Module": translate}
