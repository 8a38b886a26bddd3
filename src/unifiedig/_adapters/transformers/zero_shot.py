"""A zero-shot pipeline as a classifier over its candidate labels."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from unifiedig._adapters.torch.model_call import prepare_model
from unifiedig._adapters.transformers.head import create_network
from unifiedig._adapters.transformers.padded_batches import append_tokens
from unifiedig._adapters.transformers.tokenization import Tokenizer
from unifiedig._ir import CallArguments, Options
from unifiedig._networks.contract import Inputs, Network
from unifiedig._networks.text import EncodedText, TextInput, TextTask, read_texts
from unifiedig._networks.text_spans import TextSource, select_spans
from unifiedig._networks.tokens import INPUT_IDS
from unifiedig._wrappers import TorchModel

_DEFAULT_TEMPLATE = "This example is {}."


class ZeroShot:
    """The model reads the text once for each label, followed by a hypothesis that stays fixed."""

    def __init__(self, pipeline: Any, tokenizer: Tokenizer, options: Options) -> None:
        parameters = pipeline._preprocess_params | pipeline._postprocess_params
        labels = parameters.get("candidate_labels")
        if not labels:
            raise ValueError(
                "The zero-shot pipeline has no candidate_labels. Pass them to its constructor: "
                "pipeline('zero-shot-classification', model, candidate_labels=[...])."
            )
        self._hypotheses = [parameters.get("hypothesis_template", _DEFAULT_TEMPLATE).format(label) for label in labels]
        self._is_multilabel = parameters.get("multi_label", False) or len(labels) == 1
        self._entailment_id = pipeline.entailment_id
        self._model = TorchModel(pipeline.model, output_names=labels)
        self._tokenizer = tokenizer
        self._options = options

    def read(self, X: Any, arguments: CallArguments) -> TextInput:
        rows, index = read_texts(X, "a string or a list of strings")
        model = prepare_model(self._model)
        distinct_tasks: dict[tuple[bytes, ...], TextTask] = {}
        texts = []
        tasks = []
        for row, (text,) in enumerate(rows):
            premise, suffixes = self._encode_pairs(row, text)
            key = tuple(part.tobytes() for suffix in suffixes for part in suffix.values())
            if key not in distinct_tasks:
                token_count = sum(len(suffix[INPUT_IDS]) for suffix in suffixes)
                distinct_tasks[key] = TextTask(
                    partial(self._open_network, model, suffixes), extra_token_count=token_count
                )
            texts.append(premise)
            tasks.append(distinct_tasks[key])
        return TextInput(select_spans(texts, arguments.spans), tasks, index)

    def _encode_pairs(self, row: int, text: str) -> tuple[EncodedText, list[Inputs]]:
        """Return the tokens before the hypothesis, and for each label the inputs from its hypothesis on."""
        pairs = [self._tokenizer.encode_row(row, text, hypothesis) for hypothesis in self._hypotheses]
        first = pairs[0]
        spans = self._tokenizer.get_spans(first)
        count = int(np.argmax(spans["segment"] == 1))
        inputs = {key: part[:count] for key, part in first.inputs.items()}
        premise = EncodedText(inputs, first.is_fixed[:count], first.tokens[:count], first.pieces[:count], spans[:count])
        premise = premise._replace(source=TextSource(first.source.strings[:1]))
        return premise, [{key: part[count:] for key, part in pair.inputs.items()} for pair in pairs]

    def _open_network(self, model: TorchModel, suffixes: list[Inputs]) -> Network:
        def compute_scores(module: nn.Module, **inputs: Any) -> torch.Tensor:
            logits = torch.stack([module(**append_tokens(inputs, suffix)).logits for suffix in suffixes], dim=1)
            entailment = logits[..., self._entailment_id]
            contradiction = logits[..., -1 if self._entailment_id == 0 else 0]
            return entailment - contradiction if self._is_multilabel else entailment

        network = create_network(model, compute_scores, self._options)
        network.declared_kind = "label_scores" if self._is_multilabel else "scores"
        return network
