"""A Whisper model without a pipeline: X holds spectrograms, and the output is the log-probability of a transcript."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

from unifiedig._adapters.torch.model_call import prepare_model
from unifiedig._adapters.torch.network import TorchNetwork
from unifiedig._adapters.transformers.audio import evaluate_model
from unifiedig._adapters.transformers.head import create_network, promote_to_float32
from unifiedig._adapters.transformers.text_targets import TargetText, TextTargets, encode_target
from unifiedig._adapters.transformers.transcripts import find_whisper_prompt
from unifiedig._ir import AdapterContext, Array, CallArguments, Options
from unifiedig._ir.arrays import to_host
from unifiedig._networks.tensor_request import TensorRequest
from unifiedig._networks.tensors import BoundTensorModel, NetworkModel
from unifiedig._wrappers import TorchModel

_FEATURES = "input_features"
#: The key of the ids (rows, transcripts, tokens) of the prompt and the transcript, padded with `_IGNORED_ID`.
_SEQUENCES = "sequences"
_IGNORED_ID = -100


def translate_model(module: nn.Module, context: AdapterContext) -> NetworkModel:
    return _WhisperModel(lambda: TorchNetwork(prepare_model(TorchModel(module)), context.options), module)


@dataclass(frozen=True)
class _WhisperModel(NetworkModel):
    module: Any

    def bind(self, background: Any, weights: Any, options: Options) -> BoundTensorModel:
        if background is None:
            raise ValueError(
                "background is None, but a Whisper model takes spectrograms. Pass the spectrogram of silence as the "
                "background, or explain its 'automatic-speech-recognition' pipeline, which needs none."
            )
        return _BoundWhisperModel(self, background, weights, options)


class _BoundWhisperModel(BoundTensorModel):
    model: _WhisperModel

    def create_request(self, X: Any, arguments: CallArguments) -> TensorRequest:
        if isinstance(X, tuple) or (isinstance(X, Mapping) and not X.keys() <= {_FEATURES, "attention_mask"}):
            return super().create_request(X, arguments)  # X holds the decoder's inputs, so the logits are explained.

        module = self.model.module
        spectrograms = _read_spectrograms(X[_FEATURES] if isinstance(X, Mapping) else X, module)
        reader = _TranscriptReader(module, spectrograms)
        targets = TextTargets(reader.encode_transcript, arguments, self.options, len(spectrograms), reader.transcribe)
        if targets.per_token and not targets.outputs.is_shared:
            raise ValueError(
                "per_token requires one target for all rows of X. Pass a string or a tuple of token ids as target, or "
                "explain the model's 'automatic-speech-recognition' pipeline."
            )
        sequences, prompt_length = reader.build_sequences(targets.rows)

        def compute_output(module: Any, input_features: Any, sequences: Any = None, attention_mask: Any = None) -> Any:
            """Whisper's encoder ignores `attention_mask`."""
            encoder_outputs = module.get_encoder()(input_features)
            scores = [
                _score_tokens(module, encoder_outputs, ids)[:, prompt_length - 1 :] for ids in sequences.unbind(1)
            ]
            return targets.combine_scores(scores)

        options = replace(self.options, output_kind="regression")
        network = create_network(prepare_model(TorchModel(module)), compute_output, options)
        request = self.create_network_request(network, options, X, arguments, {_SEQUENCES: sequences})
        request.outputs = replace(request.outputs, labels=None, resolved=targets.outputs)
        return request


def _read_spectrograms(features: Any, module: Any) -> Array:
    spectrograms = np.asarray(to_host(features))
    encoder = module.get_encoder()
    frame_count = module.config.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0]
    if spectrograms.shape[1:] != (module.config.num_mel_bins, frame_count):
        raise ValueError(
            f"X has shape {spectrograms.shape}; expected the feature extractor's input_features, of shape (rows, "
            f"{module.config.num_mel_bins}, {frame_count}). For waveforms, explain the model's pipeline."
        )
    return spectrograms


def _score_tokens(module: Any, encoder_outputs: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return the log-probability of each of `ids` (rows, tokens) but the first; 0 for padding."""
    logits = module(encoder_outputs=encoder_outputs, decoder_input_ids=ids[:, :-1].clamp(min=0), use_cache=False).logits
    return -cross_entropy(promote_to_float32(logits).mT, ids[:, 1:], reduction="none", ignore_index=_IGNORED_ID)


class _TranscriptReader:
    """Converts the transcripts of `spectrograms` (rows, bins, frames) to the decoder's ids."""

    def __init__(self, module: Any, spectrograms: Array) -> None:
        self._module = module
        self._spectrograms = spectrograms

    @cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer of the checkpoint that the model was loaded from, or None."""
        with suppress(OSError, ValueError):
            return AutoTokenizer.from_pretrained(self._module.name_or_path) if self._module.name_or_path else None
        return None

    def _generate(self, row: int, **options: Any) -> torch.Tensor:
        features = torch.tensor(self._spectrograms[[row]]).to(self._module.device, self._module.dtype)
        with evaluate_model(self._module):
            return self._module.generate(features, return_timestamps=False, **options)[0]

    def transcribe(self, row: int) -> TargetText:
        ids = self._generate(row).tolist()
        ids = [token_id for token_id in ids if token_id != self._module.config.eos_token_id]
        return self.encode_transcript(ids, "The model's transcript", row)

    def encode_transcript(self, value: Any, argument: str, row: int) -> TargetText:
        """Read `value`, a string or token ids, which the parameter named `argument` gives for the row index `row`."""
        if isinstance(value, str):
            if self._tokenizer is None:
                raise ValueError(
                    f"{argument} is a string, but the model's checkpoint {self._module.name_or_path!r} has no "
                    "tokenizer. Pass a tuple of token ids."
                )
            return encode_target(self._tokenizer, value, argument, row)

        config = self._module.config
        ids = np.asarray(to_host(value))
        is_sequence = ids.ndim == 1 and ids.dtype.kind in "iu" and ids.size > 0
        if (
            not is_sequence
            or ids.min() < 0
            or ids.max() >= config.vocab_size
            or ids[0] == config.decoder_start_token_id
        ):
            raise ValueError(
                f"{argument} for row {row} of X is {value!r:.60}; expected a string, or a tuple of token ids below "
                f"{config.vocab_size} without the prompt, as the tokenizer returns with add_special_tokens=False."
            )
        tokens = [self._tokenizer.decode([token_id]) if self._tokenizer else f" {token_id}" for token_id in ids]
        return TargetText(self._tokenizer.decode(ids) if self._tokenizer else "".join(tokens), ids.tolist(), tokens)

    def build_sequences(self, rows: list[list[TargetText]]) -> tuple[Array, int]:
        """Return the input `_SEQUENCES` for each row's transcripts, and the length of the prompt."""
        prompts = [
            find_whisper_prompt(self._module, partial(self._generate, row), row, transcripts)
            for row, transcripts in enumerate(rows)
        ]
        prompt_length = len(prompts[0])
        token_count = max(len(transcript.ids) for transcripts in rows for transcript in transcripts)
        sequences = np.full((len(rows), len(rows[0]), prompt_length + token_count), _IGNORED_ID)
        for row, transcripts in enumerate(rows):
            for index, transcript in enumerate(transcripts):
                sequences[row, index, : prompt_length + len(transcript.ids)] = prompts[row] + transcript.ids
        return sequences, prompt_length
