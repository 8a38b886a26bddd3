"""Audio pipelines: how they read a clip, where their models form frames, and classification."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch

from unifiedig._adapters.torch.model_call import MODEL_LOCK, evaluation_mode, prepare_model
from unifiedig._adapters.torch.network import TorchNetwork
from unifiedig._adapters.transformers.architecture import find_pretrained_model
from unifiedig._adapters.transformers.pipelines import detect_output_kind
from unifiedig._ir import AdapterContext, Array, CallArguments
from unifiedig._networks.audio import AudioNetwork, AudioTask, Framing
from unifiedig._networks.contract import Inputs
from unifiedig._wrappers import TorchModel

#: The extractors that follow Kaldi's filter banks have this fixed hop length, in samples.
_KALDI_HOP_LENGTH = 160
#: The layers that may return a waveform model's frames as (clips, frames, channels), in order of preference.
_FRAME_LAYERS = "feature_projection.projection", "layer_norm"
_MODEL_INPUTS = "input_values", "input_features", "attention_mask"


def translate_classifier(pipeline: Any, context: AdapterContext) -> AudioNetwork:
    framing = find_framing(pipeline)
    options = replace(context.options, attribute_after=framing.layer_name)

    def open_network() -> TorchNetwork:
        network = TorchNetwork(prepare_model(TorchModel(pipeline.model)), options)
        network.declared_kind = detect_output_kind(pipeline)
        return network

    def create_tasks(waveforms: list[Array], arguments: CallArguments) -> tuple[list[AudioTask], None]:
        return [AudioTask(open_network, partial(_predict_logits, pipeline))] * len(waveforms), None

    return AudioNetwork(framing, partial(decode_clip, pipeline), partial(extract_inputs, pipeline), create_tasks)


def _predict_logits(pipeline: Any, waveform: Array) -> Array:
    """Return the logits of the pipeline's own preprocessing and forward pass."""
    with evaluate_model(pipeline.model):
        outputs = pipeline.forward(preprocess_clip(pipeline, waveform), **pipeline._forward_params)
    return outputs["logits"][0].double().numpy()


@contextmanager
def evaluate_model(model: torch.nn.Module) -> Iterator[None]:
    """Run `model` in evaluation mode, without gradients or another thread's hooks."""
    with MODEL_LOCK, evaluation_mode(model.modules()), torch.no_grad():
        yield


def find_framing(pipeline: Any) -> Framing:
    """Return where the pipeline's model has one vector for each step of time."""
    model = find_pretrained_model(pipeline.model)
    extractor = pipeline.feature_extractor
    rate = extractor.sampling_rate
    match model.config.model_type:
        case "whisper":
            return Framing(extractor.hop_length, rate, time_axis=1, input_name="input_features")
        case "audio-spectrogram-transformer":
            return Framing(_KALDI_HOP_LENGTH, rate, time_axis=0, input_name="input_values")
        case "wav2vec2-bert":
            return Framing(_KALDI_HOP_LENGTH * extractor.stride, rate, time_axis=0, input_name="input_features")

    # A waveform model normalizes its input, so a path of waveforms from silence would be one jump at its start.
    names = {module: name for name, module in pipeline.model.named_modules()}
    layers = dict(model.base_model.named_modules())
    layer = next((layers[name] for name in _FRAME_LAYERS if name in layers), None)
    if layer is None or not hasattr(model.config, "conv_stride"):
        raise TypeError(
            f"The frames of a {type(model).__name__} are not known; expected Whisper, an audio spectrogram "
            "transformer, or a model like wav2vec 2.0. Pass pipeline.model, with the tensors that it takes as X."
        )
    return Framing(int(np.prod(model.config.conv_stride)), rate, time_axis=0, layer_name=names[layer])


class _RecordingExtractor:
    """Forwards to a feature extractor, and keeps each waveform that it is called on."""

    def __init__(self, extractor: Any) -> None:
        self._extractor = extractor
        self.waveforms: list[Array] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._extractor, name)

    def __call__(self, waveform: Any, **kwargs: Any) -> Any:
        self.waveforms.append(np.array(waveform, np.float32))
        return self._extractor(waveform, **kwargs)


def decode_clip(pipeline: Any, clip: Any) -> Array:
    """Return the waveform that the pipeline passes to its extractor, after decoding and resampling `clip`."""
    recorder = copy(pipeline)
    recorder.feature_extractor = _RecordingExtractor(pipeline.feature_extractor)
    preprocess_clip(recorder, fspath(clip) if isinstance(clip, PathLike) else clip)
    return recorder.feature_extractor.waveforms[0]


def preprocess_clip(pipeline: Any, clip: Any) -> Mapping[str, Any]:
    """Return the pipeline's model inputs for `clip`, which must fit in one chunk."""
    # Speech recognition removes the entries of a dict that it reads.
    result = pipeline.preprocess(dict(clip) if isinstance(clip, Mapping) else clip, **pipeline._preprocess_params)
    chunks = [result] if isinstance(result, Mapping) else list(result)
    if len(chunks) != 1:
        raise ValueError(f"the pipeline's chunk_length_s splits it into {len(chunks)} chunks; pass a shorter clip.")
    return chunks[0]


def extract_inputs(pipeline: Any, waveform: Array) -> Inputs:
    inputs = preprocess_clip(pipeline, waveform)
    tensors = {name: inputs[name][0] for name in _MODEL_INPUTS if name in inputs}
    return {name: (part.float() if part.dtype == torch.bfloat16 else part).numpy() for name, part in tensors.items()}
