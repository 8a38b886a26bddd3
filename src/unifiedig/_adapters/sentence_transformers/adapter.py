"""Explains `CrossEncoder.predict`, and `SentenceTransformer.similarity` between a query and a document."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from unifiedig._adapters.sentence_transformers import public_calls
from unifiedig._adapters.sentence_transformers.pooling import gate_pooling
from unifiedig._adapters.sentence_transformers.public_calls import Features, ModelInput, PublicCall
from unifiedig._adapters.sentence_transformers.tokenization import encode_row
from unifiedig._adapters.torch.model_call import MODEL_LOCK, prepare_model
from unifiedig._adapters.transformers.architecture import find_pretrained_model, get_padding_ids
from unifiedig._adapters.transformers.gated_network import create_gating
from unifiedig._adapters.transformers.head import copy_to_float32, create_network, promote_to_float32
from unifiedig._adapters.transformers.pipelines import PipelineOptions
from unifiedig._adapters.transformers.tokenization import Tokenizer, replace_surrogates
from unifiedig._ir import AdapterContext, Array, CallArguments, Options, RejectedModelError
from unifiedig._ir.labels import is_shared_target
from unifiedig._ir.outputs import ResolvedOutputs
from unifiedig._ir.request import PER_TOKEN_ERROR
from unifiedig._networks.contract import Network
from unifiedig._networks.text import EncodedText, TextInput, TextNetwork, TextTask, read_texts
from unifiedig._networks.text_spans import select_spans
from unifiedig._wrappers import TorchModel

_PAIRS = "a (query, document) pair or a list of such pairs"


class _Rows(NamedTuple):
    """One X after tokenization."""

    model: TorchModel
    call: PublicCall
    texts: list[EncodedText]
    #: That of any row. Its entries other than tensors are the same for all rows.
    model_input: ModelInput


def _encode_rows(model: Any, call: PublicCall, strings: Array, arguments: CallArguments) -> _Rows:
    if arguments.per_token:
        raise ValueError(PER_TOKEN_ERROR)
    tokenizer = Tokenizer(model.tokenizer, model, PipelineOptions())
    encoded = [encode_row(model, call, tokenizer, row, tuple(parts)) for row, parts in enumerate(strings)]
    texts = select_spans([text for text, _ in encoded], arguments.spans)
    with MODEL_LOCK:  # A pass on another thread would leave its hooks in a copy.
        module = copy_to_float32(prepare_model(TorchModel(model)).fn)
    return _Rows(TorchModel(module), call, texts, encoded[0][1])


def _create_task(
    rows: _Rows,
    read_output: Callable[[Any, Features], torch.Tensor],
    compute_score: Callable[[torch.Tensor], torch.Tensor],
    options: Options,
) -> TextTask:
    """Return the task that integrates the model's forward pass, and verifies it against the public call.

    `read_output` converts the result of the forward pass to that of the public call, which `compute_score` converts
    to the explained output.
    """
    constants = {key: value for key, value in rows.model_input.features.items() if not torch.is_tensor(value)}
    string_count = len(rows.texts[0].source.strings)

    def run_forward(model: Any, **inputs: Any) -> torch.Tensor:
        with gate_pooling(model, inputs["attention_mask"]):
            return compute_score(read_output(model, model(constants | inputs, **rows.model_input.forward_kwargs)))

    def run_public_call(model: Any, **inputs: Any) -> torch.Tensor:
        return compute_score(public_calls.call_on_features(model, rows.call, constants | inputs, string_count))

    def open_network(function: Callable[..., torch.Tensor]) -> Network:
        network = create_network(rows.model, function, options)
        network.declared_kind = "regression"
        return network

    return TextTask(partial(open_network, run_forward), partial(open_network, run_public_call), pools_tokens=True)


def _read_pairs(model: Any, options: Options, X: Any, arguments: CallArguments) -> TextInput:
    strings, index = read_texts(X, _PAIRS, pairs=True)
    if strings.shape[1] == 1:
        raise ValueError(f"X must be {_PAIRS}, but holds single strings. Write one pair as a tuple.")
    rows = _encode_rows(model, public_calls.predict_scores, strings, arguments)
    if model.num_labels == 1:
        rows = rows._replace(model=replace(rows.model, output_names=["score"]))
    task = _create_task(rows, _read_scores, lambda scores: scores.reshape(len(scores), -1), options)
    return TextInput(rows.texts, [task] * len(strings), index)


def _read_scores(model: Any, features: Features) -> torch.Tensor:
    scores = promote_to_float32(features["scores"])
    return scores if model.activation_fn is None else model.activation_fn(scores)


def _read_documents(model: Any, options: Options, X: Any, arguments: CallArguments) -> TextInput:
    strings, index = read_texts(X, "a document or a list of documents")
    values = {"target": arguments.target} | ({} if arguments.versus is None else {"versus": arguments.versus})
    columns = [_read_queries(value, argument, len(strings)) for argument, value in values.items()]
    row_queries = list(zip(*columns, strict=True))
    rows = _encode_rows(model, public_calls.encode_documents, strings, arguments)

    # The first call of `similarity` assigns the default function to the model.
    compute_similarity = copy(model).similarity
    tasks = {}
    for queries in dict.fromkeys(row_queries):
        embeddings = [public_calls.encode_query(rows.model.fn, replace_surrogates(query)) for query in queries]
        compute_score = partial(_compare_embeddings, compute_similarity, embeddings)
        tasks[queries] = _create_task(rows, _read_embeddings, compute_score, options)

    names = [[" - ".join(queries)] for queries in row_queries]
    outputs = ResolvedOutputs("similarity", names, all(map(is_shared_target, values.values())), per_token=False)
    return TextInput(rows.texts, [tasks[queries] for queries in row_queries], index, outputs)


def _read_queries(value: Any, argument: str, row_count: int) -> list[str]:
    """Return one query for each row, from the `value` of the parameter named `argument`."""
    queries = [value] * row_count if is_shared_target(value) else list(value)
    if len(queries) != row_count:
        raise ValueError(f"{argument} has {len(queries)} entries but X has {row_count} rows; pass one entry per row.")
    for query in queries:
        if not isinstance(query, str):
            raise ValueError(
                f"{argument} holds {query!r:.40}; expected the query with which the documents are compared, as in "
                f"explainer(documents, {argument}='a query'), or a list with one query for each row."
            )
    return list(map(str, queries))


def _read_embeddings(model: Any, features: Features) -> torch.Tensor:
    return features["sentence_embedding"][:, : model.truncate_dim]


def _compare_embeddings(
    compute_similarity: Callable[..., torch.Tensor], queries: list[torch.Tensor], documents: torch.Tensor
) -> torch.Tensor:
    """Return each document's similarity to the first query, minus that to any second, shape (n, 1)."""
    documents = promote_to_float32(documents)
    scores = compute_similarity(torch.stack(queries).to(documents), documents).T
    return scores if len(queries) == 1 else scores[:, :1] - scores[:, 1:]


def _create_text_network(model: Any, options: Options, read_input: Callable[..., TextInput]) -> TextNetwork:
    if find_pretrained_model(model) is None or not hasattr(model.tokenizer, "convert_ids_to_tokens"):
        raise RejectedModelError(
            f"This {type(model).__name__} starts with a {type(model[0]).__name__} module and has backend "
            f"{model.backend!r}; expected a Transformer module with a tokenizer, and backend 'torch'."
        )

    def open_network() -> Network:
        return create_network(TorchModel(model), type(model).forward, options)

    get_token_id = Tokenizer(model.tokenizer, model, PipelineOptions()).get_token_id
    padding_ids = get_padding_ids(model, model.tokenizer)
    gating = create_gating(model, model.tokenizer)
    return TextNetwork(open_network, partial(read_input, model, options), get_token_id, padding_ids, gating)


def _require_default_scale(options: Options, explanation: str) -> None:
    for name, allowed in (("output_scale", ("auto",)), ("output_kind", ("auto", "regression"))):
        if (value := getattr(options, name)) not in allowed:
            raise ValueError(f"{name}={value!r} does not apply; omit it. {explanation}")


def _translate_cross_encoder(model: Any, context: AdapterContext) -> TextNetwork:
    _require_default_scale(
        context.options,
        "A CrossEncoder is explained on the scale of its predict, which its activation_fn sets: torch.nn.Identity() "
        "gives logits, and torch.nn.Sigmoid() or torch.nn.Softmax(dim=1) probabilities.",
    )
    return _create_text_network(model, context.options, _read_pairs)


def _translate_embedder(model: Any, context: AdapterContext) -> TextNetwork:
    _require_default_scale(context.options, "A SentenceTransformer is explained on the scale of its similarity.")
    if context.options.loss:
        raise ValueError("A SentenceTransformer has no loss against a label; use Explainer, with a query as target.")
    return _create_text_network(model, context.options, _read_documents)


ADAPTERS = {"CrossEncoder": _translate_cross_encoder, "SentenceTransformer": _translate_embedder}
