"""Small random transformers with real tokenizers, and Captum as their oracle."""

from functools import cache

import torch
import transformers as hf
from captum.attr import IntegratedGradients

import unifiedig as uig

BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROBERTA = "FacebookAI/roberta-base"
GPT2 = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"

_LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
_ENCODER = _LAYERS | {"intermediate_size": 8, "initializer_range": 0.4}
_ENCODER_DECODER_SIZES = {
    f"{half}_{size}": 2 for half in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")
}
_SEQ2SEQ = _ENCODER_DECODER_SIZES | {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.4}
_FAMILIES = {
    "bert": (hf.BertConfig, BERT, _ENCODER),
    "roberta": (hf.RobertaConfig, ROBERTA, _ENCODER),
    "gpt2": (hf.GPT2Config, GPT2, _LAYERS | {"initializer_range": 0.4}),
    "llama": (hf.LlamaConfig, CHAT, _ENCODER),
    "t5": (
        hf.T5Config,
        T5,
        {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
        | {"decoder_start_token_id": 0},
    ),
    "pegasus": (hf.PegasusConfig, T5, _SEQ2SEQ | {"decoder_start_token_id": 0}),
    "bart": (hf.BartConfig, ROBERTA, _SEQ2SEQ),
}
load_tokenizer = cache(hf.AutoTokenizer.from_pretrained)


@cache
def build_tiny_model(family, head, labels=("O", "PER", "LOC")):
    config, name, sizes = _FAMILIES[family]
    tokenizer = load_tokenizer(name)
    labels = ("start", "end") if head == "QuestionAnswering" else labels
    names = {"id2label": dict(enumerate(labels)), "label2id": {label: k for k, label in enumerate(labels)}}
    torch.manual_seed(0)
    model = getattr(hf, f"AutoModelFor{head}").from_config(config(vocab_size=len(tokenizer), **names, **sizes))
    return uig.TextModel(model.eval(), tokenizer)


def encode_text(text_model, text, **settings):
    return text_model.tokenizer(text, return_tensors="pt", **settings).input_ids


def compute_captum_values(text_model, ids, is_moving, token, compute_scores, n_steps=40):
    """Return each token's attribution of ``compute_scores(vectors)``. Tokens in `is_moving` start at `token`, or at
    zero.
    """
    embed = text_model.model.get_input_embeddings()
    vectors = embed(ids).detach()
    start = 0.0 if token == 0 else embed(torch.tensor(text_model.tokenizer.convert_tokens_to_ids(token))).detach()
    baseline = torch.where(torch.as_tensor(is_moving)[:, None], start, vectors)
    values = IntegratedGradients(compute_scores).attribute(vectors, baseline, n_steps=n_steps, internal_batch_size=20)
    return values.sum(-1)[0].detach().numpy()


def build_log_probability_function(model, answer, decoder_start_ids=None):
    """Return a function from a prompt's embeddings to the log-probability of each token of `answer`."""

    def compute_scores(vectors):
        ids = answer.expand(len(vectors), -1)
        if decoder_start_ids is None:
            embeddings = torch.cat([vectors, model.get_input_embeddings()(ids[:, :-1])], dim=1)
            logits = model(inputs_embeds=embeddings, logits_to_keep=ids.shape[1]).logits
        else:
            decoded = torch.cat([torch.tensor(decoder_start_ids).expand(len(ids), -1), ids[:, :-1]], dim=1)
            logits = model(inputs_embeds=vectors, decoder_input_ids=decoded).logits[:, -ids.shape[1] :]
        return logits.log_softmax(2).gather(2, ids[..., None])[..., 0]

    return compute_scores
