"""Speech recognition pipelines, whose explained output is the log-probability of a transcript."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, ctc_loss, pad

from unifiedig._adapters.torch.model_call import prepare_model
from unifiedig._adapters.transformers.audio import (
    decode_clip,
    evaluate_model,
    extract_inputs,
    find_framing,
    preprocess_clip,
)
from unifiedig._adapters.transformers.head import Tensors, create_network, promote_to_float32
from unifiedig._adapters.transformers.text_targets import TargetText, TextTargets, encode_target
from unifiedig._adapters.transformers.vocabulary import compute_log_probabilities
from unifiedig._ir import AdapterContext, Array, CallArguments, Options
from unifiedig._ir.outputs import ResolvedOutputs
from unifiedig._networks.audio import AudioNetwork, AudioTask, Framing
from unifiedig._networks.contract import Inputs
from unifiedig._wrappers import TorchModel

_ENCODER_STATES = "encoder_states"


def translate_recognizer(pipeline: Any, context: AdapterContext) -> AudioNetwork:
    scorer_type = {"seq2seq_whisper": _WhisperScorer, "ctc": _CtcScorer}.get(pipeline.type)
    if scorer_type is None:
        raise TypeError(
            f"A speech recognition pipeline of type {pipeline.type!r} cannot be explained; expected Whisper or a CTC "
            "model without a language model. Pass pipeline.model, with the tensors that it takes as X."
        )
    scorer = scorer_type(pipeline, context.options)
    return AudioNetwork(scorer.framing, partial(decode_clip, pipeline), scorer.extract_inputs, scorer.create_tasks)


class _TranscriptScorer(ABC):
    """Resolves the transcripts of a call, and creates each clip's task."""

    def __init__(self, pipeline: Any, options: Options) -> None:
        self.pipeline = pipeline
        self.framing = self.find_framing()
        self._options = replace(options, output_kind="regression", attribute_after=self.framing.layer_name)

    def find_framing(self) -> Framing:
        return find_framing(self.pipeline)

    def extract_inputs(self, waveform: Array) -> Inputs:
        """Return the inputs of `compute_scores` for one clip, without a sample axis."""
        return extract_inputs(self.pipeline, waveform)

    @abstractmethod
    def read_prompt(self, row: int, waveform: Array, transcripts: list[TargetText], per_token: bool) -> list[int]:
        """Check that `transcripts` can be scored on `waveform`, and return the ids that the model reads before them."""

    @abstractmethod
    def compute_scores(self, module: nn.Module, inputs: Tensors, prompt: list[int], ids: list[int]) -> torch.Tensor:
        """Return the terms of the log-probability of `ids`, (clips, terms)."""

    @abstractmethod
    def compute_reference_scores(self, inputs: Tensors, prompt: list[int], ids: list[int]) -> torch.Tensor:
        """Return the same for one clip from the model's plain call."""

    def create_tasks(self, waveforms: list[Array], arguments: CallArguments) -> tuple[list[AudioTask], ResolvedOutputs]:
        tokenizer = self.pipeline.tokenizer

        def transcribe_clip(row: int) -> TargetText:
            with evaluate_model(self.pipeline.model):
                text = self.pipeline(waveforms[row])["text"]
            return encode_target(tokenizer, text, "The pipeline's transcript", row)

        targets = TextTargets(
            partial(encode_target, tokenizer), arguments, self._options, len(waveforms), transcribe_clip
        )
        return [self._create_task(row, waveform, targets) for row, waveform in enumerate(waveforms)], targets.outputs

    def _create_task(self, row: int, waveform: Array, targets: TextTargets) -> AudioTask:
        transcripts = targets.rows[row]
        prompt = self.read_prompt(row, waveform, transcripts, targets.per_token)

        def combine_scores(scores: list[torch.Tensor]) -> torch.Tensor:
            output = targets.combine_scores(scores)
            return pad(output, (0, targets.output_count - output.shape[1]))

        def compute_output(module: nn.Module, **inputs: Any) -> torch.Tensor:
            return combine_scores([self.compute_scores(module, inputs, prompt, ids) for _, ids, _ in transcripts])

        def predict(waveform: Array) -> Array:
            inputs = preprocess_clip(self.pipeline, waveform)
            tensors = {name: part.to(self.pipeline.device) for name, part in inputs.items() if torch.is_tensor(part)}
            with evaluate_model(self.pipeline.model):
                scores = [self.compute_reference_scores(tensors, prompt, ids) for _, ids, _ in transcripts]
            return combine_scores(scores)[0].cpu().numpy()

        model = prepare_model(TorchModel(self.pipeline.model))
        return AudioTask(partial(create_network, model, compute_output, self._options), predict)


class _PromptFoundError(Exception):
    """Stops generation at its first step."""


def find_whisper_prompt(model: Any, generate: Callable[..., Any], row: int, transcripts: list[TargetText]) -> list[int]:
    """Return the ids that `generate` passes the decoder first, and check that `transcripts` fit after them."""
    prompt: list[int] = []

    def record_prompt(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        prompt.extend(ids[0].tolist())
        raise _PromptFoundError

    with suppress(_PromptFoundError):
        generate(logits_processor=[record_prompt])
    no_timestamps_id = getattr(model.generation_config, "no_timestamps_token_id", None)
    if no_timestamps_id is not None and prompt[-1] != no_timestamps_id:
        prompt.append(no_timestamps_id)

    max_count = model.config.max_target_positions - len(prompt) + 1
    if (token_count := max(len(transcript.ids) for transcript in transcripts)) > max_count:
        raise ValueError(f"The transcript of row {row} of X has {token_count} tokens; expected at most {max_count}.")
    return prompt


class _WhisperScorer(_TranscriptScorer):
    """A transcript continues the prompt that the pipeline builds: the language, the task and no timestamps.

    The frames are the encoder's outputs. On a path of spectrograms the score jumps abruptly, with large attributions of
    alternating sign, and each node would cost a pass through the encoder.
    """

    def find_framing(self) -> Framing:
        extractor = self.pipeline.feature_extractor
        hop_length = extractor.n_samples // self.pipeline.model.config.max_source_positions
        return Framing(hop_length, extractor.sampling_rate, time_axis=0, input_name=_ENCODER_STATES)

    def extract_inputs(self, waveform: Array) -> Inputs:
        pipeline = self.pipeline
        features = preprocess_clip(pipeline, waveform)["input_features"].to(pipeline.device)
        with evaluate_model(pipeline.model):
            states = pipeline.model.get_encoder()(features).last_hidden_state
        return {_ENCODER_STATES: promote_to_float32(states[0]).cpu().numpy()}

    def read_prompt(self, row: int, waveform: Array, transcripts: list[TargetText], per_token: bool) -> list[int]:
        pipeline = self.pipeline
        extractor = pipeline.feature_extractor
        if len(waveform) > extractor.n_samples:
            raise ValueError(
                f"Row {row} of X lasts {len(waveform) / extractor.sampling_rate:.4g} s, but Whisper reads "
                f"{extractor.chunk_length} s at a time; split it into shorter clips."
            )
        with evaluate_model(pipeline.model):
            return find_whisper_prompt(
                pipeline.model, partial(pipeline, waveform, return_timestamps=False), row, transcripts
            )

    def compute_scores(self, module: nn.Module, inputs: Tensors, prompt: list[int], ids: list[int]) -> torch.Tensor:
        states = inputs[_ENCODER_STATES]
        decoder_ids = torch.tensor(prompt + ids[:-1], device=states.device).repeat(len(states), 1)
        arguments = {"encoder_outputs": (states,), "decoder_input_ids": decoder_ids, "use_cache": False}
        return compute_log_probabilities(module, arguments, range(-len(ids), 0), ids)

    def compute_reference_scores(self, inputs: Tensors, prompt: list[int], ids: list[int]) -> torch.Tensor:
        sequence = torch.tensor([prompt + ids], device=self.pipeline.device)
        logits = self.pipeline.model(inputs["input_features"], decoder_input_ids=sequence[:, :-1]).logits
        losses = cross_entropy(promote_to_float32(logits[0]), sequence[0, 1:], reduction="none")
        return -losses[None, len(prompt) - 1 :]


class _CtcScorer(_TranscriptScorer):
    """The probability of a transcript is summed over all its alignments with the frames."""

    def read_prompt(self, row: int, waveform: Array, transcripts: list[TargetText], per_token: bool) -> list[int]:
        if per_token:
            raise ValueError("per_token needs a model that generates tokens one by one, unlike CTC; omit per_token.")
        frame_count = int(self.pipeline.model._get_feat_extract_output_lengths(len(waveform)))
        for text, ids, _ in transcripts:
            # A repeated token needs a blank frame in between.
            if len(ids) + np.count_nonzero(np.diff(ids) == 0) > frame_count:
                raise ValueError(
                    f"The transcript {text!r:.60} is too long for the {frame_count} frames of row {row} of X."
                )
        return []

    def compute_scores(self, module: nn.Module, inputs: Tensors, prompt: list[int], ids: list[int]) -> torch.Tensor:
        scores = promote_to_float32(module(**inputs).logits).log_softmax(2)
        clip_count, frame_count, _ = scores.shape
        losses = ctc_loss(
            scores.transpose(0, 1),
            torch.tensor(ids, device=scores.device).repeat(clip_count, 1),
            [frame_count] * clip_count,
            [len(ids)] * clip_count,
            blank=self.pipeline.model.config.pad_token_id,
            reduction="none",
        )
        return -losses[:, None]

    def compute_reference_scores(self, inputs: Tensors, prompt: list[int], ids: list[int]) -> torch.Tensor:
        model = self.pipeline.model
        loss = model(**inputs, labels=torch.tensor([ids], device=self.pipeline.device)).loss
        return -loss.reshape(1, 1) * (len(ids) if model.config.ctc_loss_reduction == "mean" else 1)
