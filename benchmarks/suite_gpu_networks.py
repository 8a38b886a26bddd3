"""Networks with random weights on a GPU, by the wall clock.

The peer is Captum's `IntegratedGradients` at its default of 50 nodes, in batches that fill the device. "Bare passes"
are forward and backward passes in the same batches, at as many points as Unified IG evaluated.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import transformers as hf
from captum.attr import IntegratedGradients
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import unifiedig as uig
from benchmarks.gpu_harness import DEVICE, IS_GPU, measure_on_device
from benchmarks.harness import ResultRow

#: About where black lies among normalized pixels.
BLACK = -2.0
IMAGE_SHAPE = (16, 3, 224, 224) if IS_GPU else (1, 3, 32, 32)
#: (texts, tokens). A reranker's query takes the first `QUERY_LENGTH` tokens.
RERANKER_SHAPE = (256, 128) if IS_GPU else (2, 12)
QUERY_LENGTH = 8
PROMPT_LENGTH = 2000 if IS_GPU else 20
TABLE_SHAPE = (100_000, 32) if IS_GPU else (1000, 32)
VOCABULARY_SIZE = 32_000 if IS_GPU else 100
MINILM_SIZES = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
#: The default Llama configuration has 6.7 billion weights.
DECODER_SIZES = {} if IS_GPU else {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}


class Case(NamedTuple):
    name: str
    explain: Callable[[], uig.Explanation]
    #: A module that each of the model's passes calls once, with an entry for each point on the first axis.
    counted_module: nn.Module
    #: Captum's function, with one output for each row of `inputs`.
    compute_output: Callable[[torch.Tensor], torch.Tensor]
    inputs: torch.Tensor
    baselines: torch.Tensor
    points_per_pass: int


def count_points(case):
    """Return the number of points at which `case.explain` differentiates the model."""
    counts = []
    with case.counted_module.register_forward_hook(
        lambda _, __, output: counts.append(len(output) * output.requires_grad)
    ):
        case.explain()
    return sum(counts)


def run_captum(case):
    method = IntegratedGradients(case.compute_output)
    batches = zip(case.inputs.split(case.points_per_pass), case.baselines.split(case.points_per_pass), strict=True)
    parts = [method.attribute(*batch, internal_batch_size=case.points_per_pass) for batch in batches]
    return torch.cat(parts).float().numpy(force=True)


def run_bare_passes(case, point_count):
    for indices in torch.arange(point_count, device=DEVICE).split(case.points_per_pass):
        points = case.inputs[indices % len(case.inputs)].requires_grad_()
        torch.autograd.grad(case.compute_output(points).sum(), points)


def benchmark_case(case):
    point_count = count_points(case)
    explained = measure_on_device(case.explain)
    captum = measure_on_device(lambda: run_captum(case))
    bare = measure_on_device(lambda: run_bare_passes(case, point_count))
    note = (
        f"{point_count / len(case.inputs):.0f} points per row; estimated error "
        f"{explained.result.integration_error.mean():.1%}; {explained.megabytes:.0f} MB, "
        f"Captum {captum.megabytes:.0f} MB"
    )
    return ResultRow(case.name, explained.seconds, {"Captum": captum.seconds, "bare passes": bare.seconds}, note)


def build_model(auto_class, config, dtype=torch.float32):
    with torch.device(DEVICE):
        return auto_class.from_config(config, dtype=dtype).eval().requires_grad_(False)


def build_tokenizer():
    """Return a tokenizer whose words are the token ids in decimal."""
    tokenizer = Tokenizer(models.WordLevel({str(index): index for index in range(VOCABULARY_SIZE)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0")


def format_text(ids):
    return " ".join(map(str, ids.tolist()))


def create_resnet_case():
    model = build_model(hf.AutoModelForImageClassification, hf.ResNetConfig())
    images = torch.randn(IMAGE_SHAPE, device=DEVICE)
    return Case(
        f"ResNet-50; pixels of {len(images)} images",
        lambda: uig.Explainer(model, BLACK)(images),
        model.resnet.embedder,
        lambda points: model(points).logits.diff()[:, 0],
        images,
        torch.full_like(images, BLACK),
        points_per_pass=128,
    )


def create_reranker_case():
    config = hf.BertConfig(vocab_size=VOCABULARY_SIZE, num_labels=1, **MINILM_SIZES)
    model = build_model(hf.AutoModelForSequenceClassification, config)
    text_model = uig.TextModel(model, build_tokenizer())
    ids = torch.randint(1, VOCABULARY_SIZE, RERANKER_SHAPE, device=DEVICE)
    pairs = [(format_text(row[:QUERY_LENGTH]), format_text(row[QUERY_LENGTH:])) for row in ids]
    embed = model.get_input_embeddings()
    return Case(
        f"MiniLM reranker; {len(pairs)} texts of {ids.shape[1]} tokens",
        lambda: uig.Explainer(text_model)(pairs),
        model.classifier,
        lambda points: model(inputs_embeds=points).logits[:, 0],
        embed(ids),
        embed(ids * (torch.arange(ids.shape[1], device=DEVICE) < QUERY_LENGTH)),
        points_per_pass=512,
    )


def create_decoder_case():
    config = hf.LlamaConfig(vocab_size=VOCABULARY_SIZE, **DECODER_SIZES)
    model = build_model(hf.AutoModelForCausalLM, config, torch.bfloat16)
    text_model = uig.TextModel(model, build_tokenizer())
    ids = torch.randint(1, VOCABULARY_SIZE, (1, PROMPT_LENGTH), device=DEVICE)
    answer_id = 1

    def compute_output(points):
        logits = model(inputs_embeds=points, logits_to_keep=1, use_cache=False).logits
        return logits[:, 0].float().log_softmax(1)[:, answer_id]

    embed = model.get_input_embeddings()
    return Case(
        f"Llama of {model.num_parameters():.1e} weights in bfloat16; {PROMPT_LENGTH} tokens",
        lambda: uig.Explainer(text_model)(format_text(ids[0]), target=(answer_id,)),
        model.lm_head,
        compute_output,
        embed(ids),
        embed(torch.zeros_like(ids)),
        points_per_pass=2,
    )


def create_mlp_case():
    sizes = TABLE_SHAPE[1], 512, 512, 512
    blocks = [nn.Sequential(nn.Linear(*pair), nn.LayerNorm(pair[1]), nn.GELU()) for pair in pairwise(sizes)]
    model = nn.Sequential(*blocks, nn.Linear(sizes[-1], 1)).to(DEVICE).eval().requires_grad_(False)
    X = torch.randn(TABLE_SHAPE, device=DEVICE)
    return Case(
        f"MLP with LayerNorm; {len(X):,} rows",
        lambda: uig.Explainer(model, 0)(X),
        model[-1],
        lambda points: model(points)[:, 0],
        X,
        torch.zeros_like(X),
        points_per_pass=100_000,
    )


def run_suite():
    torch.manual_seed(0)
    for create_case in create_resnet_case, create_reranker_case, create_decoder_case, create_mlp_case:
        yield benchmark_case(create_case())
