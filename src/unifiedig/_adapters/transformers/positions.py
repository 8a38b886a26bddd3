"""Heads that score the positions of a text: question answering and token classification."""

import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from torch import nn
from torch.nn.functional import pad

from unifiedig._adapters.transformers.head import Head, Row, Target, TargetBatch, Tensors, promote_to_float32
from unifiedig._adapters.transformers.padded_batches import count_tokens, select_positions
from unifiedig._ir import Array
from unifiedig._ir.labels import find_label_indices
from unifiedig._networks.text import TextTask, read_texts
from unifiedig._networks.tokens import INPUT_IDS

#: Number of tokens in the longest predicted answer.
_MAX_ANSWER_LENGTH = 30
_PARTS = "question", "context"
_PAIRS = "a list of (question, context) pairs, or have a 'question' and a 'context'"


class AnswerSpan(Head):
    scale = "margin"

    def read_rows(self, X: Any) -> tuple[list[Row], pd.Index | None]:
        texts, index = read_texts(_read_pairs(X), _PAIRS, pairs=True)
        if texts.shape[1] != len(_PARTS):
            raise ValueError(f"X must be {_PAIRS}.")
        return [Row(row, pair, self.tokenizer.encode_row(row, *pair)) for row, pair in enumerate(texts)], index

    def resolve_target(self, row: Row, value: Any, argument: str) -> Target:
        """Of an answer that occurs several times, select the occurrence with the highest score."""
        spans = self.tokenizer.get_spans(row.encoded)
        context = np.flatnonzero(spans["segment"] == 1)
        candidates: list[tuple[Any, Any]]
        if value is None:
            candidates = [(first, last) for k, first in enumerate(context) for last in context[k:][:_MAX_ANSWER_LENGTH]]
        else:
            candidates = _find_occurrences(value, row.text[1], spans, context) if isinstance(value, str) else []
        if not candidates:
            expected = "an answer" if value is None else f"{argument} {value!r:.60}"
            raise ValueError(
                f"The context in row {row.position} of X does not hold {expected} as whole tokens; copy the answer "
                "from it."
            )
        first, last = candidates[0]
        if len(candidates) > 1:
            logits = self.evaluate_row(self._compute_logits, row.encoded.inputs)
            logits = logits.take(self.get_output_positions(row.encoded.inputs, np.arange(len(spans))), axis=1)
            first, last = max(candidates, key=lambda span: logits[0, span[0]] + logits[1, span[1]])
        name = row.text[1][spans["start"][first] : spans["end"][last]].strip()
        return Target((name,), positions=(int(first), int(last)))

    def create_task(self, row: Row, targets: list[Target], per_token: bool) -> TextTask:
        task = replace(super().create_task(row, targets, per_token), fixes_first_text=True)
        # A probability is normalized over all positions.
        all_positions = tuple(range(len(row.encoded.tokens)))
        return replace(task, scored_positions=all_positions) if self.needs_probabilities else task

    def _compute_logits(self, module: nn.Module, **inputs: Any) -> torch.Tensor:
        """Return the start and end logits, shape (n, 2, positions)."""
        output = module(**inputs)
        return promote_to_float32(torch.stack([output.start_logits, output.end_logits], dim=1))

    def compute_scores(self, module: nn.Module, inputs: Tensors, targets: list[TargetBatch]) -> list[torch.Tensor]:
        scores = self._compute_logits(module, **inputs)
        if self.needs_probabilities:
            scores = scores.masked_fill(self._find_padding(inputs, scores)[:, None], -torch.inf).log_softmax(2)
        indices = [self.get_output_positions(inputs, target.positions) % scores.shape[2] for target in targets]
        return [scores.gather(2, endpoints[..., None].to(scores.device)).sum(1) for endpoints in indices]

    def _find_padding(self, inputs: Tensors, logits: torch.Tensor) -> torch.Tensor:
        """Return a mask (n, positions) of the padding among the positions of `logits` (n, 2, positions)."""
        padded_length = inputs[INPUT_IDS].shape[1]
        is_padding = torch.arange(padded_length, device=logits.device) >= count_tokens(inputs).to(logits.device)
        extra_count = logits.shape[2] - padded_length
        return pad(is_padding, (extra_count, 0) if self.is_right_aligned else (0, extra_count))

    def compute_reference_scores(self, module: nn.Module, inputs: Tensors, target: Target) -> torch.Tensor:
        output = module(**inputs)
        terms = []
        for name, position in zip(("start_logits", "end_logits"), target.positions, strict=True):
            logits = promote_to_float32(getattr(output, name))
            terms.append(self.select_text_logits(logits, inputs)[:, position])
            if self.needs_probabilities:
                terms.append(-logits.logsumexp(1))
        return torch.stack(terms, dim=1).sum(1, keepdim=True)


def _read_pairs(X: Any) -> Any:
    """Return X as pairs. Frames and dicts are read by name."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        if not set(_PARTS) <= set(frame.columns):
            raise ValueError(f"X must be {_PAIRS}, but has the columns {frame.columns}.")
        return frame.select(*_PARTS).to_native()
    if isinstance(X, Mapping):
        columns: list[Any] = [X.get(part) for part in _PARTS]
        return [columns] if all(np.ndim(column) == 0 for column in columns) else pd.DataFrame(X, columns=_PARTS)
    if isinstance(X, list):
        return [[row.get(part) for part in _PARTS] if isinstance(row, Mapping) else row for row in X]
    return X


def _find_occurrences(answer: str, text: str, spans: Array, context: Array) -> list[tuple[int, int]]:
    """Return the first and last token of each occurrence of `answer` in `text` that splits no token."""
    answer = answer.strip()
    occurrences = []
    for match in re.finditer(f"(?={re.escape(answer)})", text) if answer else ():
        start = match.start()
        inside = context[(spans["end"][context] > start) & (spans["start"][context] < start + len(answer))]
        if len(inside) and text[spans["start"][inside[0]] : spans["end"][inside[-1]]].strip() == answer:
            occurrences.append((inside[0], inside[-1]))
    return occurrences


class WordLabel(Head):
    """A word's label probabilities are those of its first token, unless the pipeline aggregates its tokens."""

    scale = "centered_score"
    can_share_target = False

    def resolve_target(self, row: Row, value: Any, argument: str) -> Target:
        spans = self.tokenizer.get_spans(row.encoded)
        words = np.unique(spans["word"][spans["segment"] == 0])
        if not (isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], Integral)):
            raise ValueError(
                f"{argument} for row {row.position} of X is {value!r:.40}, but a token classifier needs a word's index "
                "and a label, such as (0, 'predicted')."
            )
        word, label = value
        if not -len(words) <= word < len(words):
            raise ValueError(f"{argument} asks for word {word}, but row {row.position} of X has {len(words)} words.")
        tokens = tuple(np.flatnonzero(spans["word"] == words[word]).tolist())
        text = row.text[spans["start"][tokens[0]] : spans["end"][tokens[-1]]].strip()

        aggregation = self.tokenizer.options.aggregation
        if aggregation == "max":
            tokens = (tokens[self._predict_probabilities(row, tokens).max(axis=1).argmax()],)
        elif aggregation != "average":
            tokens = tokens[:1]

        labels = [self.config.id2label[k] for k in range(self.config.num_labels)]
        if label == "predicted" and label not in labels:
            label_index = self._predict_probabilities(row, tokens).mean(axis=0).argmax()
        else:
            (label_index,) = find_label_indices([label], labels, argument)
        return Target((f"{text}: {labels[label_index]}",), (int(label_index),), tokens)

    def _predict_probabilities(self, row: Row, tokens: tuple[int, ...]) -> Array:
        """Return shape (tokens, labels)."""
        logits = self.evaluate_row(self._compute_logits, row.encoded.inputs)
        return softmax(logits[self.get_output_positions(row.encoded.inputs, np.array(tokens))], axis=1)

    def _compute_logits(self, module: nn.Module, **inputs: Any) -> torch.Tensor:
        return promote_to_float32(module(**inputs).logits)

    def compute_scores(self, module: nn.Module, inputs: Tensors, targets: list[TargetBatch]) -> list[torch.Tensor]:
        logits = self._compute_logits(module, **inputs)
        results = []
        for target in targets:
            by_token = select_positions(logits, self.get_output_positions(inputs, target.positions)).log_softmax(2)
            is_token = (target.positions >= 0)[..., None].to(logits.device)
            scores = by_token.masked_fill(~is_token, -torch.inf).logsumexp(1) - is_token.sum(1).to(logits).log()
            if not self.needs_probabilities:
                scores = scores - scores.mean(1, keepdim=True)
            results.append(scores.gather(1, target.ids.to(scores.device)))
        return results

    def compute_reference_scores(self, module: nn.Module, inputs: Tensors, target: Target) -> torch.Tensor:
        logits = self.select_text_logits(module(**inputs).logits, inputs)[:, list(target.positions)]
        # In float64, a small probability does not underflow.
        scores = logits.cpu().double().softmax(2).mean(1).log()
        center = 0.0 if self.needs_probabilities else scores.mean(1)
        return (scores[:, target.ids[0]] - center)[:, None]
