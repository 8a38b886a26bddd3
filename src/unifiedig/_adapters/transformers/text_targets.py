"""Targets that are texts which a model writes about a clip or an image, and how their scores become one output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unifiedig._adapters.transformers.head import is_predicted
from unifiedig._ir import CallArguments, Options
from unifiedig._ir.labels import is_shared_target
from unifiedig._ir.outputs import ResolvedOutputs


class TargetText(NamedTuple):
    text: str
    ids: list[int]
    #: The name of each of `ids`.
    tokens: list[str]


#: From a value of `target` or `versus`, that parameter's name and a row index to the text.
type TargetEncoder = Callable[[Any, str, int], TargetText]


class TextTargets:
    """The `target`, and any `versus`, of each of `row_count` rows. `predict` returns the default for a row index.

    Attributes
    ----------
    rows : list
        For each row, its target, followed by its `versus` if there is one.
    outputs : ResolvedOutputs
    output_count : int
        The largest number of outputs of a row.
    """

    def __init__(
        self,
        encode: TargetEncoder,
        arguments: CallArguments,
        options: Options,
        row_count: int,
        predict: Callable[[int], TargetText],
    ) -> None:
        if options.loss == "squared_error":
            raise ValueError("loss='squared_error' does not apply to a model that writes text; use loss='log_loss'.")
        if arguments.per_token and arguments.versus is not None:
            raise ValueError("per_token cannot pair the tokens of two texts; omit per_token or versus.")
        self._options = options
        self.per_token = arguments.per_token
        values = {"y" if options.loss else "target": arguments.target}
        values |= {} if arguments.versus is None else {"versus": arguments.versus}
        columns = [
            list(map(predict, range(row_count)))
            if is_predicted(value)
            else _encode_argument(encode, value, argument, row_count)
            for argument, value in values.items()
        ]
        self.rows = [list(targets) for targets in zip(*columns, strict=True)]

        if self.per_token:
            names = [targets[0].tokens for targets in self.rows]
        else:
            names = [[" - ".join(target.text for target in targets)] for targets in self.rows]
        is_shared = all(is_shared_target(value) and not is_predicted(value) for value in values.values())
        scale = "probability" if options.output_scale == "probability" else "log_probability"
        self.outputs = ResolvedOutputs("loss" if options.loss else scale, names, is_shared, self.per_token)
        self.output_count = max(map(len, names))

    def combine_scores(self, scores: list[torch.Tensor]) -> torch.Tensor:
        """Return the explained output from the log-probability terms, (n, terms), of each of a row's targets."""
        if not self.per_token:
            scores = [score.sum(1, keepdim=True) for score in scores]
        if self._options.output_scale == "probability":
            scores = [score.exp() for score in scores]
        output = scores[0] - scores[1] if len(scores) > 1 else scores[0]
        return -output if self._options.loss else output


def _encode_argument(encode: TargetEncoder, value: Any, argument: str, row_count: int) -> list[TargetText]:
    texts = [value] * row_count if is_shared_target(value) else list(value)
    if len(texts) != row_count:
        raise ValueError(f"{argument} has {len(texts)} entries but X has {row_count} rows; pass one entry per row.")
    return [encode(text, argument, row) for row, text in enumerate(texts)]


def encode_target(tokenizer: Any, text: Any, argument: str, row: int) -> TargetText:
    """Tokenize `text`, the value of the parameter named `argument` for the row at index `row`."""
    ids = tokenizer(text, add_special_tokens=False).input_ids if isinstance(text, str) else []
    if not ids:
        raise ValueError(f"{argument} for row {row} of X is {text!r:.60}; expected a string with at least one token.")
    if tokenizer.unk_token_id in ids and tokenizer.unk_token not in text:
        raise ValueError(
            f"{argument} for row {row} of X, {text!r:.60}, has characters outside the tokenizer's vocabulary. Write it "
            "as the pipeline does, with the same case and punctuation."
        )
    return TargetText(text, ids, [tokenizer.decode([token_id]) for token_id in ids])
