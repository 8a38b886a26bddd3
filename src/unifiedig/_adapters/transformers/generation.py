"""Heads that choose words from a vocabulary: causal, encoder-decoder and masked language models."""

import inspect
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from unifiedig._adapters.transformers.head import (
    BatchScoreFunction,
    Head,
    Row,
    Target,
    TargetBatch,
    Tensors,
    promote_to_float32,
    repeat_target,
)
from unifiedig._adapters.transformers.padded_batches import Indices, append_tokens, count_tokens
from unifiedig._adapters.transformers.prefix_cache import PrefixCache, PrefixCaches
from unifiedig._adapters.transformers.tokenization import Chat
from unifiedig._adapters.transformers.vocabulary import compute_log_probabilities, compute_logits
from unifiedig._ir import Array
from unifiedig._networks.gated_text import ATTENTION_MASK
from unifiedig._networks.text import TextTask
from unifiedig._networks.tokens import INPUT_IDS


class _VocabularyHead(Head):
    @abstractmethod
    def _prepare_call(self, inputs: Tensors, target: TargetBatch) -> tuple[Tensors, Indices]:
        """Return the model's arguments, and the indices along its output at which it scores ``target.ids``."""

    @abstractmethod
    def _encode_target(self, row: Row, text: str, argument: str) -> Target:
        """Tokenize `text`, the value of the parameter named `argument`."""

    @abstractmethod
    def _count_reference_positions(self, row: Row, target: Target) -> int:
        """Return the number of positions at which the plain call computes logits."""

    def _create_target(self, row: Row, ids: Iterable[Any], names: Iterable[str]) -> Target:
        return Target(tuple(names), tuple(map(int, ids)))

    @cached_property
    def _vocabulary_size(self) -> int:
        return self.config.get_text_config(decoder=True).vocab_size

    def resolve_target(self, row: Row, value: Any, argument: str) -> Target:
        if isinstance(value, str):
            return self._encode_target(row, value, argument)
        if value is None:
            ids = [self._predict_token(row)]
        else:
            ids = list(value) if np.ndim(value) == 1 and self.supports_per_token else [value]
        if not ids or not all(
            isinstance(token_id, Integral) and 0 <= int(token_id) < self._vocabulary_size for token_id in ids
        ):
            raise ValueError(f"{argument} for row {row.position} of X is {value!r:.40}; pass a string or token ids.")
        return self._create_target(row, ids, [self.tokenizer.backend.decode([token_id]) for token_id in ids])

    def _predict_token(self, row: Row) -> int:
        """Return the id of the most likely token, among the pipeline's `targets` if it has any."""
        placeholder = self._create_target(row, [0], [""])

        def compute_next_logits(module: nn.Module, **inputs: Any) -> torch.Tensor:
            return compute_logits(module, *self._prepare_call(inputs, repeat_target(placeholder, inputs)))[:, 0]

        logits = self.evaluate_row(compute_next_logits, row.encoded.inputs)
        candidates = self.tokenizer.options.candidate_ids
        return int(logits.argmax() if candidates is None else candidates[logits[candidates].argmax()])

    def create_task(self, row: Row, targets: list[Target], per_token: bool) -> TextTask:
        reference_positions = max(self._count_reference_positions(row, target) for target in targets)
        return replace(
            super().create_task(row, targets, per_token),
            extra_token_count=sum(len(target.ids) for target in targets),
            logit_count=max(len(target.ids) for target in targets) * self._vocabulary_size,
            reference_logit_count=reference_positions * self._vocabulary_size,
        )

    def compute_scores(
        self, module: nn.Module, inputs: Tensors, targets: list[TargetBatch], prefix: PrefixCache | None = None
    ) -> list[torch.Tensor]:
        def prepare_call(target: TargetBatch) -> tuple[Tensors, Indices]:
            arguments, positions = self._prepare_call(inputs, target)
            return arguments if prefix is None else prefix.replace_prefix(arguments), positions

        def score_tokens(target: TargetBatch) -> torch.Tensor:
            scores = compute_log_probabilities(module, *prepare_call(target), target.ids.clamp(min=0))
            return scores.masked_fill(target.ids.to(scores.device) < 0, 0.0)

        if any(target.ids.shape[1] > 1 for target in targets):
            return list(map(score_tokens, targets))
        # One pass serves both `target` and `versus` if each is a single token.
        scores = compute_logits(module, *prepare_call(targets[0]))[:, 0].log_softmax(1)
        return [scores.gather(1, target.ids.to(scores.device)) for target in targets]

    def _require_known_tokens(self, row: Row, text: str, ids: Array, argument: str) -> None:
        backend = self.tokenizer.backend
        if not len(ids):
            raise ValueError(
                f"{argument} for row {row.position} of X is {text!r}, which has no tokens; pass some text."
            )
        if backend.unk_token_id in ids and backend.unk_token not in text:
            raise ValueError(
                f"{argument} for row {row.position} of X, {text!r:.60}, has characters outside the tokenizer's "
                "vocabulary; remove or replace them."
            )


class Continuation(_VocabularyHead):
    """The continuation of a causal model."""

    supports_per_token = True

    @cached_property
    def _prefix_caches(self) -> PrefixCaches:
        return PrefixCaches(self)

    @cached_property
    def _score_functions(self) -> dict[int, BatchScoreFunction]:
        """By the identity of the prefix cache that they use."""
        return {}

    @cached_property
    def _takes_logits_to_keep(self) -> bool:
        return "logits_to_keep" in inspect.signature(self.pretrained.forward).parameters

    def read_rows(self, X: Any) -> tuple[list[Row], pd.Index | None]:
        chats = _read_chats(X)
        if chats is None:
            return super().read_rows(X)
        rows = [Row(row, chat, self.tokenizer.encode_chat(row, chat)) for row, chat in enumerate(chats)]
        return rows, X.index if isinstance(X, pd.Series) else None

    def resolve_target(self, row: Row, value: Any, argument: str) -> Target:
        target = super().resolve_target(row, value, argument)
        self.tokenizer.check_length(row.position, self._count_tokens(row, target), " with its continuation")
        return target

    def create_task(self, row: Row, targets: list[Target], per_token: bool) -> TextTask:
        prefix = self._get_prefix(row, targets)
        task = super().create_task(row, targets, per_token)
        return replace(task, cached_token_count=0 if prefix is None else prefix.length)

    def select_score_function(self, row: Row, targets: list[Target]) -> BatchScoreFunction:
        prefix = self._get_prefix(row, targets)
        return self._score_functions.setdefault(id(prefix), partial(self.compute_scores, prefix=prefix))

    def _get_prefix(self, row: Row, targets: list[Target]) -> PrefixCache | None:
        if self.options.attribute_after is not None or self.config.is_encoder_decoder:
            return None
        return self._prefix_caches.get_cache(row.encoded, max(self._count_tokens(row, target) for target in targets))

    def _count_tokens(self, row: Row, target: Target) -> int:
        """Return the number of tokens that the decoder reads. The last token is scored but never read."""
        return len(row.encoded.tokens) + len(target.ids) - 1

    def _count_reference_positions(self, row: Row, target: Target) -> int:
        return len(target.ids) if self._takes_logits_to_keep else self._count_tokens(row, target)

    def _encode_target(self, row: Row, text: str, argument: str) -> Target:
        """Return the tokens that follow the prompt's when both are tokenized as one text."""
        tokenizer = self.tokenizer
        prompt = tokenizer.options.prefix + row.text if isinstance(row.text, str) else tokenizer.render_chat(row.text)
        prompt_ids = tokenizer.encode(prompt, add_special_tokens=False).inputs[INPUT_IDS]
        concatenated = tokenizer.encode(prompt + text, add_special_tokens=False)
        count = len(prompt_ids)
        if not np.array_equal(concatenated.inputs[INPUT_IDS][:count], prompt_ids):
            raise ValueError(
                f"{argument} for row {row.position} of X, {text!r:.60}, cannot be tokenized as given: its start forms "
                "one token with the end of the prompt. End the prompt with a whole word and no space, and start the "
                "continuation with the space, as in 'It is' and ' late'. After a chat, start it without one."
            )
        ids = concatenated.inputs[INPUT_IDS][count:]
        self._require_known_tokens(row, text, ids, argument)
        pieces = concatenated.pieces[count:]
        # Some tokenizers count a word's space with the token before it.
        pieces[0] = text[: max(len(text) - len("".join(pieces)), 0)] + pieces[0]
        return self._create_target(row, ids, pieces)

    def _prepare_call(self, inputs: Tensors, target: TargetBatch) -> tuple[Tensors, Indices]:
        ids = inputs[INPUT_IDS]
        prompt = {INPUT_IDS: ids, ATTENTION_MASK: inputs.get(ATTENTION_MASK, torch.ones_like(ids))}
        # A token is read only if another one follows it.
        continuation = {INPUT_IDS: target.ids[:, :-1].clamp(min=0), ATTENTION_MASK: target.ids[:, 1:] >= 0}
        padding_counts = ids.shape[1] - count_tokens(prompt)
        positions = torch.arange(-target.ids.shape[1], 0, device=ids.device) - padding_counts
        return _create_arguments(inputs) | append_tokens(prompt, continuation), positions

    def compute_reference_scores(self, module: nn.Module, inputs: Tensors, target: Target) -> torch.Tensor:
        labels = _repeat_ids(target.ids, inputs)
        ids = torch.hstack([inputs[INPUT_IDS], labels])[:, :-1].contiguous()
        arguments = _create_arguments(inputs) | {INPUT_IDS: ids, ATTENTION_MASK: torch.ones_like(ids)}
        if self._takes_logits_to_keep:
            arguments["logits_to_keep"] = len(target.ids)
        return _compute_negative_loss(module(**arguments).logits[:, -len(target.ids) :], labels)


class DecodedContinuation(Continuation):
    """The output of an encoder-decoder model. It may be a prefix, so the end-of-sequence token is not scored."""

    @cached_property
    def _special_labels(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the tokenizer adds before and after a decoder's text, such as a language and an end token."""
        example = self.tokenizer.encode("a", is_target=True)
        ids = example.inputs[INPUT_IDS].tolist()
        first, last = np.flatnonzero(~example.is_fixed)[[0, -1]]
        return tuple(ids[:first]), tuple(ids[last + 1 :])

    @cached_property
    def _decoder_start(self) -> tuple[int, ...]:
        """The ids that the decoder reads before the first word, as in training."""
        leading, _ = self._special_labels
        if not hasattr(self.pretrained, "prepare_decoder_input_ids_from_labels"):
            return self.config.decoder_start_token_id, *leading
        labels = torch.tensor(self.tokenizer.encode("a", is_target=True).inputs[INPUT_IDS][None])
        return tuple(self.pretrained.prepare_decoder_input_ids_from_labels(labels)[0, : len(leading) + 1].tolist())

    def _count_tokens(self, row: Row, target: Target) -> int:
        return len(target.ids)

    def _count_reference_positions(self, row: Row, target: Target) -> int:
        return len(target.ids) + sum(map(len, self._special_labels))

    def _encode_target(self, row: Row, text: str, argument: str) -> Target:
        encoded = self.tokenizer.encode(text, is_target=True)
        ids = encoded.inputs[INPUT_IDS][~encoded.is_fixed]
        self._require_known_tokens(row, text, ids, argument)
        return self._create_target(row, ids, np.array(encoded.pieces, object)[~encoded.is_fixed])

    def _prepare_call(self, inputs: Tensors, target: TargetBatch) -> tuple[Tensors, Indices]:
        decoder_ids = torch.hstack([_repeat_ids(self._decoder_start, inputs), target.ids[:, :-1].clamp(min=0)])
        return _create_arguments(inputs) | {"decoder_input_ids": decoder_ids}, range(-target.ids.shape[1], 0)

    def compute_reference_scores(self, module: nn.Module, inputs: Tensors, target: Target) -> torch.Tensor:
        """Pass the target as labels, as in training, so that the model derives its decoder's input itself."""
        leading, trailing = self._special_labels
        labels = _repeat_ids(leading + target.ids + trailing, inputs)
        arguments = _create_arguments(inputs) | {"labels": labels}
        if hasattr(self.pretrained, "prepare_decoder_input_ids_from_labels"):
            arguments["decoder_input_ids"] = self.pretrained.prepare_decoder_input_ids_from_labels(labels)
        scores = _compute_negative_loss(module(**arguments).logits[:, -labels.shape[1] :], labels)
        return scores[:, len(leading) : len(leading) + len(target.ids)]


class MaskedWord(_VocabularyHead):
    def read_rows(self, X: Any) -> tuple[list[Row], pd.Index | None]:
        rows, index = super().read_rows(X)
        mask = self.tokenizer.backend.mask_token
        for row in rows:
            if (count := row.encoded.tokens.count(mask)) != 1:
                raise ValueError(f"Row {row.position} of X has {count} masks; write {mask} in it once.")
        return rows, index

    def _create_target(self, row: Row, ids: Iterable[Any], names: Iterable[str]) -> Target:
        position = row.encoded.tokens.index(self.tokenizer.backend.mask_token)
        return Target(tuple(name.strip() for name in names), tuple(map(int, ids)), (position,))

    def _count_reference_positions(self, row: Row, target: Target) -> int:
        return len(row.encoded.tokens)

    def _encode_target(self, row: Row, text: str, argument: str) -> Target:
        """Return the word's token in the mask's position, where it may take a space or continue another word."""
        backend = self.tokenizer.backend
        masked = row.encoded.inputs[INPUT_IDS]
        is_mask = masked == backend.mask_token_id
        filled_text = row.text.replace(backend.mask_token, text.strip())
        filled = self.tokenizer.encode(filled_text, **self.tokenizer.options.tokenizer_kwargs).inputs[INPUT_IDS]
        if len(filled) != len(masked) or (filled != masked)[~is_mask].any():
            raise ValueError(
                f"{argument} for row {row.position} of X, {text!r:.60}, is not one token at the mask position. Pass a "
                "word that the tokenizer keeps whole, or a token's id."
            )
        self._require_known_tokens(row, text, filled[is_mask], argument)
        return self._create_target(row, filled[is_mask], [text])

    def _prepare_call(self, inputs: Tensors, target: TargetBatch) -> tuple[Tensors, Indices]:
        return inputs, self.get_output_positions(inputs, target.positions)

    def compute_reference_scores(self, module: nn.Module, inputs: Tensors, target: Target) -> torch.Tensor:
        logits = self.select_text_logits(module(**inputs).logits, inputs)
        return _compute_negative_loss(logits[:, list(target.positions)], _repeat_ids(target.ids, inputs))


def _repeat_ids(ids: tuple[int, ...], inputs: Tensors) -> torch.Tensor:
    """Return `ids` once for each sample of `inputs`, shape (n, len(ids))."""
    return inputs[INPUT_IDS].new_tensor(ids).repeat(len(inputs[INPUT_IDS]), 1)


def _create_arguments(inputs: Tensors) -> Tensors:
    """Return the inputs that `generate` gets from a pipeline, for a pass without a cache."""
    return {key: value for key, value in inputs.items() if key != "token_type_ids"} | {"use_cache": False}


def _compute_negative_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the negative cross-entropy of `logits` (n, k, vocabulary) for `labels` (n, k), shape (n, k)."""
    losses = cross_entropy(promote_to_float32(logits).flatten(0, 1), labels.to(logits.device).ravel(), reduction="none")
    return -losses.reshape(labels.shape)


def _read_chats(X: Any) -> list[Chat] | None:
    """Return None unless X is a list of messages, or several such lists."""
    if not isinstance(X, list | tuple | pd.Series) or not len(X):
        return None
    rows = [X] if isinstance(next(iter(X)), Mapping) else list(X)
    if np.ndim(rows[0]) != 1 or not any(isinstance(message, Mapping) for message in rows[0]):
        return None
    for row, chat in enumerate(rows):
        if np.ndim(chat) != 1 or not len(chat) or not all(map(_is_message, chat)):
            raise ValueError(f"Row {row} of X is not a chat: a list of dicts with a 'role' and a string 'content'.")
    return [list(chat) for chat in rows]


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" in message and isinstance(message.get("content"), str)
