"""Tiny transformers of many architectures with a word tokenizer, and an autograd loop over their attention gates."""

from functools import cache

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *"abcdefghijklmnop"]
_MIN_LOG_GATE = -60
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = _IDS | {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
_ENCODER = _LAYERS | {"intermediate_size": 16}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 4}
_WINDOWED = _DECODER | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_SEQ2SEQ = _IDS | {"d_model": 16, "init_std": 0.3, "decoder_start_token_id": 2}
_SEQ2SEQ |= {
    f"{half}_{size}": 2 for half in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim", "layers")
}
ENCODERS = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "distilbert": _LAYERS | {"hidden_dim": 16},
    "albert": _ENCODER | {"embedding_size": 8},
    "modernbert": _ENCODER | {"local_attention": 4, "classifier_pooling": "mean", "cls_token_id": 1, "sep_token_id": 2},
    "mpnet": _ENCODER,
    "deberta-v2": _ENCODER | {"pooler_hidden_size": 16, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
}
DECODERS = {
    "gpt2": _LAYERS,
    "llama": _DECODER,
    "qwen3": _DECODER,
    "gpt_neox": _ENCODER | {"rotary_pct": 0.5},
    "mistral": _DECODER | {"sliding_window": 4},
    "gemma2": _WINDOWED,
}
ENCODER_DECODERS = {
    "t5": _IDS | {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": _SEQ2SEQ,
}
OTHERS = {
    "mamba": _IDS | {"hidden_size": 8, "num_hidden_layers": 1},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
}


@cache
def build_tokenizer(adds_tokens=True):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_tokens:
        backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep", "mask", "unk")}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **special
    )


@cache
def build_model(model_type, head, implementation=None, label_count=1):
    settings = (ENCODERS | DECODERS | ENCODER_DECODERS | OTHERS)[model_type]
    config = hf.AutoConfig.for_model(model_type, vocab_size=len(WORDS), num_labels=label_count, **settings)
    torch.manual_seed(0)
    return getattr(hf, f"AutoModelFor{head}").from_config(config, attn_implementation=implementation).eval()


def encode(*texts, adds_tokens=True):
    return build_tokenizer(adds_tokens)(*texts, return_tensors="pt").input_ids


class GatedSoftmax(torch.overrides.TorchFunctionMode):
    """Multiplies eager attention weights by `gates` (n, tokens) and renormalizes them.

    It tells the layers apart by shape, so a decoder must read fewer tokens than its encoder.
    """

    def __init__(self, gates):
        super().__init__()
        self.gates = gates

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__ != "softmax" or result.ndim != 4 or result.shape[3] != self.gates.shape[1]:
            return result
        factors = self.gates[:, None, None]
        if result.shape[2] == result.shape[3]:
            factors = torch.where(torch.eye(result.shape[3], dtype=torch.bool), 1.0, factors)
        return result * factors / (result * factors).sum(3, keepdim=True)


def integrate_autograd(compute_scores, is_moving, node_count=512):
    """Return the attributions of ``compute_scores(gates)``, by the midpoint rule in the root of ``-log(gate)``."""
    roots = (torch.arange(node_count) + 0.5) / node_count
    moving_gates = torch.exp(_MIN_LOG_GATE * roots**2)
    weights = -2 * _MIN_LOG_GATE * roots * moving_gates / node_count
    is_moving = torch.as_tensor(is_moving)
    gates = torch.where(is_moving, moving_gates[:, None], 1.0).requires_grad_()
    with GatedSoftmax(gates):
        (gradients,) = torch.autograd.grad(compute_scores(gates).sum(), gates)
    return (weights @ gradients * is_moving).numpy()
