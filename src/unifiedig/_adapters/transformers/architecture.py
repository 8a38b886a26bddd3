"""What a transformers model declares about itself, read through the wrappers of torch and peft."""

from pkgutil import resolve_name
from typing import Any

#: The class names that transformers lists for each task, mapped to the head that explains it. Heads import torch.
_HEADS = {
    "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES": "positions:AnswerSpan",
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES": "positions:WordLabel",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": "generation:DecodedContinuation",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES": "generation:MaskedWord",
}


def find_pretrained_model(model: Any) -> Any:
    """Return the outermost `PreTrainedModel` in `model`, or None."""
    for module in model.modules() if hasattr(model, "modules") else ():
        if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__):
            return module
    return None


def select_head(model: Any) -> str | None:
    """Return the head for `model` as "module:Class", or None if its outputs are explained as they are."""
    pretrained = find_pretrained_model(model)
    # peft forwards `config`. A user-defined module around a backbone has other outputs, and no `config`.
    if pretrained is None or not hasattr(_unwrap_model(model), "config"):
        return None
    class_names = {base.__name__ for base in type(pretrained).__mro__}
    for task, head in _HEADS.items():
        task_classes = resolve_name(f"transformers.models.auto.modeling_auto:{task}")
        if any(name in class_names for name in task_classes.values()):
            return head
    if not pretrained.can_generate():
        return None
    return "generation:DecodedContinuation" if pretrained.config.is_encoder_decoder else "generation:Continuation"


def get_max_length(model: Any, tokenizer: Any) -> int:
    """Return the largest number of tokens that `model` can read."""
    pretrained = find_pretrained_model(model)
    position_count = getattr(getattr(pretrained or model, "config", None), "max_position_embeddings", -1)
    if position_count <= 0:
        return tokenizer.model_max_length

    # RoBERTa's family numbers its positions from the padding id on.
    table = getattr(getattr(getattr(pretrained, "base_model", None), "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    unused_count = 0 if padding_index is None else padding_index + 1
    return min(tokenizer.model_max_length, position_count - unused_count - count_virtual_tokens(model))


def count_virtual_tokens(model: Any) -> int:
    """Return the number of tokens that a peft prompt adapter puts before the text."""
    return getattr(getattr(_unwrap_model(model), "active_peft_config", None), "num_virtual_tokens", None) or 0


def get_padding_ids(model: Any, tokenizer: Any) -> tuple[int, ...]:
    """Return the ids that the model's configuration or the tokenizer treat as padding, in that order."""
    pretrained = find_pretrained_model(model)
    config = None if pretrained is None else pretrained.config.get_text_config()
    ids = dict.fromkeys([getattr(config, "pad_token_id", None), tokenizer.pad_token_id])
    return tuple(token_id for token_id in ids if token_id is not None)


def _unwrap_model(model: Any) -> Any:
    """Return the module inside `torch.compile` and the data-parallel wrappers. `model` may be another framework's."""
    return (
        resolve_name("unifiedig._adapters.torch.model_call:unwrap_module")(model)
        if hasattr(model, "modules")
        else model
    )
