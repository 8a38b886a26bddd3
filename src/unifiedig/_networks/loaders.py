"""Reads a torch DataLoader whose batches hold a model's inputs."""

from typing import Any

import numpy as np

from unifiedig._networks.arrays import split_inputs
from unifiedig._networks.contract import Inputs, Network

_RANDOM_SAMPLERS = frozenset({"RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"})


def read_data_loader(loader: Any, network: Network) -> Inputs:
    """Concatenate all batches of `loader`."""
    if loader.batch_sampler is None:
        raise ValueError("X is a DataLoader without batches; give it a batch_size.")
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler).__name__ in _RANDOM_SAMPLERS or getattr(sampler, "shuffle", False):
        raise ValueError(
            "X is a DataLoader that shuffles, so the result's rows would not match the dataset's. Pass "
            "DataLoader(loader.dataset, batch_size=loader.batch_size)."
        )

    batches = [split_inputs(_extract_inputs(batch, network), "X", network) for batch in loader]
    if not batches:
        raise ValueError("X is an empty DataLoader; pass at least one row.")
    layouts = {tuple((key, np.shape(part)[1:]) for key, part in batch.items()) for batch in batches}
    if len(layouts) > 1:
        raise ValueError(
            "X is a DataLoader whose batches have rows of different shapes. Pad all to one shape, or call the "
            "explainer on each batch."
        )
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def _extract_inputs(batch: Any, network: Network) -> Any:
    """Return the model's inputs in `batch`. A loader collates a dataset's tuples into lists."""
    if not isinstance(batch, tuple | list):
        return batch
    if len(batch) > max(len(network.input_names), 1):
        raise ValueError(
            f"X is a DataLoader whose batches have {len(batch)} parts, more than the model has arguments, so some may "
            "be labels. Pass the inputs alone, such as torch.cat([batch[0] for batch in loader])."
        )
    return tuple(batch) if len(batch) > 1 else batch[0]
