"""Chooses what to explain by a model's head, or by its pipeline."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

from unifiedig._adapters.transformers import pipelines
from unifiedig._adapters.transformers.architecture import get_padding_ids, select_head
from unifiedig._adapters.transformers.gated_network import create_gating
from unifiedig._adapters.transformers.images import ImageNetwork
from unifiedig._adapters.transformers.pipelines import PipelineOptions
from unifiedig._adapters.transformers.tokenization import Tokenizer
from unifiedig._ir import AdapterContext, CallArguments, RejectedModelError
from unifiedig._networks.arrays import TEXT_HINT
from unifiedig._networks.contract import Network
from unifiedig._networks.tensors import NetworkModel
from unifiedig._networks.text import TextInput, TextNetwork, TextTask, read_texts
from unifiedig._networks.text_spans import select_spans
from unifiedig._wrappers import TorchModel

_MASKED_WORD_HEAD = "generation:MaskedWord"


def translate_text(
    model: Any,
    context: AdapterContext,
    head: str | None = None,
    read_options: Callable[[Any], PipelineOptions] = lambda _: PipelineOptions(),
) -> TextNetwork:
    """Translate a `TextModel` or a pipeline; both have a `model` and a `tokenizer`.

    A pipeline names its `head` where a model may serve two tasks, as BART both translates and fills masks.
    `read_options` takes `model`, and runs at each call.
    """
    network = _translate_network(model, context)
    wrapper = model.model if isinstance(model.model, TorchModel) else TorchModel(model.model)
    if head is None and wrapper.output is None:
        head = select_head(wrapper.fn)

    def read_input(X: Any, arguments: CallArguments) -> TextInput:
        tokenizer = Tokenizer(model.tokenizer, wrapper.fn, read_options(model))
        if head is None:
            return _read_plain(network, tokenizer, X, arguments.spans)
        return _import_name(head)(wrapper, tokenizer, context.options).read(X, arguments)

    return _create_text_network(model, network, read_input, fills_masks=head == _MASKED_WORD_HEAD)


def _translate_network(model: Any, context: AdapterContext) -> NetworkModel:
    network = context.translate(model.model, context)
    if not isinstance(network, NetworkModel):
        raise RejectedModelError(
            f"TextModel needs a network, but got a {type(model.model).__name__}; pass it without TextModel."
        )
    return network


def _create_text_network(
    model: Any,
    network: NetworkModel,
    read_input: Callable[[Any, CallArguments], TextInput],
    *,
    fills_masks: bool = False,
) -> TextNetwork:
    if not hasattr(model.tokenizer, "convert_ids_to_tokens"):
        raise RejectedModelError(
            f"tokenizer is a {type(model.tokenizer).__name__}, not a transformers one. {TEXT_HINT}"
        )
    module = model.model.fn if isinstance(model.model, TorchModel) else model.model
    get_token_id = Tokenizer(model.tokenizer, module, PipelineOptions()).get_token_id
    padding_ids = get_padding_ids(module, model.tokenizer)
    gating = create_gating(module, model.tokenizer, fills_masks=fills_masks)
    return TextNetwork(network.open_network, read_input, get_token_id, padding_ids, gating)


def _import_name(name: str) -> Any:
    return resolve_name(f"{__package__}.{name}")


def _read_plain(network: NetworkModel, tokenizer: Tokenizer, X: Any, spans: Any) -> TextInput:
    """Tokenize X for a model whose outputs are explained as they are."""
    if isinstance(X, Mapping) and "text" in X:
        X = [X]
    if isinstance(X, list):
        X = [_read_record(row) if isinstance(row, Mapping) else row for row in X]
    rows, index = read_texts(X, "a string, a list of strings or a list of pairs", pairs=isinstance(X, list | tuple))
    texts = select_spans([tokenizer.encode_row(row, *strings) for row, strings in enumerate(rows)], spans)
    opened = network.open_network()
    return TextInput(texts, [TextTask(lambda: opened)] * len(texts), index)


def _read_record(record: Mapping[str, Any]) -> Any:
    """Convert a classification pipeline's form of a text or a pair. Any other dict is rejected later."""
    if record.keys() == {"text", "text_pair"}:
        return record["text"], record["text_pair"]
    return record["text"] if record.keys() == {"text"} else record


def _translate_classifier(pipeline: Any, context: AdapterContext) -> NetworkModel:
    """Translate the model of a classification pipeline, with the activation that the pipeline applies."""
    network = _translate_network(pipeline, context)

    def open_network() -> Network:
        opened = network.open_network()
        opened.declared_kind = pipelines.detect_output_kind(pipeline)
        return opened

    return replace(network, open_network=open_network)


def _translate_text_classification(pipeline: Any, context: AdapterContext) -> TextNetwork:
    network = _translate_classifier(pipeline, context)

    def read_input(X: Any, arguments: CallArguments) -> TextInput:
        options = pipelines.read_classification_options(pipeline)
        return _read_plain(network, Tokenizer(pipeline.tokenizer, pipeline.model, options), X, arguments.spans)

    return _create_text_network(pipeline, network, read_input)


def _translate_image_classification(pipeline: Any, context: AdapterContext) -> ImageNetwork:
    return ImageNetwork(_translate_classifier(pipeline, context), pipeline)


def _translate_audio_classification(pipeline: Any, context: AdapterContext) -> Any:
    return _import_name("audio:translate_classifier")(pipeline, context)


def _translate_speech_recognition(pipeline: Any, context: AdapterContext) -> Any:
    return _import_name("transcripts:translate_recognizer")(pipeline, context)


def _translate_whisper(model: Any, context: AdapterContext) -> Any:
    return _import_name("whisper:translate_model")(model, context)


def _translate_image_chat(pipeline: Any, context: AdapterContext) -> Any:
    return _import_name("image_chats:translate_pipeline")(pipeline, context)


def _translate_zero_shot(pipeline: Any, context: AdapterContext) -> TextNetwork:
    tokenizer = Tokenizer(pipeline.tokenizer, pipeline.model, pipelines.read_zero_shot_options(pipeline))
    classifier = _import_name("zero_shot:ZeroShot")(pipeline, tokenizer, context.options)
    return _create_text_network(pipeline, _translate_network(pipeline, context), classifier.read)


def _reject_pipeline(pipeline: Any, context: AdapterContext) -> TextNetwork:
    raise RejectedModelError(
        f"A {type(pipeline).__name__} cannot be explained as it is; only pipelines that classify or generate text, "
        "fill a mask, classify images or audio, or transcribe speech can. "
        "Pass pipeline.model, with the tensors that it takes as X."
    )


ADAPTERS = {
    "AudioClassificationPipeline": _translate_audio_classification,
    "AutomaticSpeechRecognitionPipeline": _translate_speech_recognition,
    "FillMaskPipeline": partial(translate_text, head=_MASKED_WORD_HEAD, read_options=pipelines.read_fill_mask_options),
    "ImageClassificationPipeline": _translate_image_classification,
    "ImageTextToTextPipeline": _translate_image_chat,
    "Pipeline": _reject_pipeline,
    "TextClassificationPipeline": _translate_text_classification,
    "TextGenerationPipeline": partial(translate_text, read_options=pipelines.read_generation_options),
    "TokenClassificationPipeline": partial(translate_text, read_options=pipelines.read_token_classification_options),
    "WhisperForConditionalGeneration": _translate_whisper,
    "ZeroShotClassificationPipeline": _translate_zero_shot,
}
