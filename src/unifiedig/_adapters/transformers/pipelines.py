"""The options of a transformers pipeline that change the model's input or the meaning of its output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from unifiedig._ir import Array
from unifiedig._ir.outputs import OutputKind
from unifiedig._networks.tokens import INPUT_IDS

#: The tokenizer's arguments that a text-generation pipeline takes at its top level.
_LENGTH_ARGUMENTS = "padding", "truncation", "max_length"
_TEMPLATE_ARGUMENTS = "tools", "documents", "continue_final_message"
#: `postprocess` computes in float32.
_SCORE_RTOL = 1e-4


@dataclass(frozen=True)
class PipelineOptions:
    """The defaults describe a `TextModel`, which has no pipeline."""

    #: From one row (a string, a tuple of two strings or a chat) to the token ids that the pipeline produces.
    preprocess: Callable[[Any], Array] | None = None
    #: Arguments of the tokenizer for a string or a pair.
    tokenizer_kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: Arguments of `apply_chat_template`, and of the tokenizer for the rendered chat.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    chat_tokenizer_kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: Fixed text before every string.
    prefix: str = ""
    #: Padding has no effect, since `generate` numbers positions by the attention mask.
    drops_padding: bool = False
    #: `preprocess` may drop leading tokens so that the continuation fits the maximum length.
    drops_leading_tokens: bool = False
    #: How a word's tokens give its label: "first", "max" or "average". Other strategies score the first token too.
    aggregation: str = "first"
    #: The token ids among which a mask's prediction is chosen; None for the whole vocabulary.
    candidate_ids: Array | None = None


def read_classification_options(pipeline: Any) -> PipelineOptions:
    def preprocess(row: Any) -> Array:
        return _preprocess_row(pipeline, row if isinstance(row, str) else {"text": row[0], "text_pair": row[1]})[
            INPUT_IDS
        ]

    return PipelineOptions(preprocess, tokenizer_kwargs=pipeline._preprocess_params)


def read_fill_mask_options(pipeline: Any) -> PipelineOptions:
    return PipelineOptions(
        lambda row: _preprocess_row(pipeline, row)[INPUT_IDS],
        tokenizer_kwargs=pipeline._preprocess_params.get("tokenizer_kwargs", {}),
        candidate_ids=pipeline._postprocess_params.get("target_ids"),
    )


def read_token_classification_options(pipeline: Any) -> PipelineOptions:
    strategy = pipeline._postprocess_params.get("aggregation_strategy")
    return PipelineOptions(
        # Every call of the pipeline resets `is_split_into_words`, whatever it was built with.
        lambda row: _preprocess_row(pipeline, row, is_split_into_words=False)[INPUT_IDS],
        aggregation="first" if strategy is None else strategy.value,
    )


def read_generation_options(pipeline: Any) -> PipelineOptions:
    from transformers.pipelines.text_generation import Chat

    def preprocess(row: Any) -> Array:
        inputs = _preprocess_row(pipeline, row if isinstance(row, str) else Chat(row))
        return inputs[INPUT_IDS][inputs["attention_mask"] != 0] if "attention_mask" in inputs else inputs[INPUT_IDS]

    parameters = pipeline._preprocess_params
    tokenizer_kwargs = _select_parameters(parameters, ("add_special_tokens", *_LENGTH_ARGUMENTS))
    tokenizer_kwargs |= parameters.get("tokenizer_encode_kwargs") or {}
    return PipelineOptions(
        preprocess,
        tokenizer_kwargs=tokenizer_kwargs,
        template_kwargs=tokenizer_kwargs | _select_parameters(parameters, _TEMPLATE_ARGUMENTS),
        chat_tokenizer_kwargs=_select_parameters(tokenizer_kwargs, _LENGTH_ARGUMENTS),
        prefix=parameters.get("prefix") or "",
        drops_padding=True,
        drops_leading_tokens=parameters.get("handle_long_generation") == "hole",
    )


def read_zero_shot_options(pipeline: Any) -> PipelineOptions:
    def preprocess(row: Any) -> Array:
        return _preprocess_row(pipeline, row[0], candidate_labels=[row[1]], hypothesis_template="{}")[INPUT_IDS]

    # `preprocess` would assign a padding token to a tokenizer that has none.
    return PipelineOptions(None if pipeline.tokenizer.pad_token is None else preprocess)


def detect_output_kind(pipeline: Any) -> OutputKind:
    """Return what a classification pipeline takes its logits for, by passing known ones to its `postprocess`."""
    import torch
    from transformers.modeling_outputs import SequenceClassifierOutput

    label_count = pipeline.model.config.num_labels
    logits = np.linspace(0.25, 2.0, label_count)
    parameters = pipeline._postprocess_params | {"top_k": label_count}
    try:
        entries = pipeline.postprocess(SequenceClassifierOutput(logits=torch.tensor(logits[None])), **parameters)
        scores = sorted(entry["score"] for entry in ([entries] if isinstance(entries, Mapping) else entries))
    except Exception as error:
        raise _create_activation_error(pipeline) from error

    candidates: dict[OutputKind, Array] = {"label_scores": expit(logits), "regression": logits}
    if label_count > 1:
        candidates["scores"] = softmax(logits)
    for kind, expected in candidates.items():
        if len(scores) == label_count and np.allclose(scores, expected, rtol=_SCORE_RTOL):
            return kind
    raise _create_activation_error(pipeline)


def _create_activation_error(pipeline: Any) -> ValueError:
    return ValueError(
        f"The scores of this {type(pipeline).__name__} are not its logits, their sigmoid, or their softmax over "
        "several labels. Change its function_to_apply or postprocess, or explain pipeline.model (for text, in a "
        "TextModel)."
    )


def _preprocess_row(pipeline: Any, row: Any, **overrides: Any) -> dict[str, Array]:
    """Return the token ids and the attention mask, each of shape (tokens,), that the pipeline makes of `row`."""
    result = pipeline.preprocess(row, **pipeline._preprocess_params | overrides)
    inputs = result if isinstance(result, Mapping) else next(result)
    return {key: inputs[key][0].numpy() for key in (INPUT_IDS, "attention_mask") if key in inputs}


def _select_parameters(parameters: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: parameters[name] for name in names if parameters.get(name) is not None}
