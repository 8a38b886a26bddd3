"""The layout of tokenized texts, whose rows differ in length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from unifiedig._explanation import shap_format
from unifiedig._explanation.grouping import Groups
from unifiedig._explanation.layouts.base import ArrayFunction, Entries, FrameColumns, Layout, check_same_shape
from unifiedig._explanation.text_units import RowUnits, TextUnit, find_units
from unifiedig._ir import Array
from unifiedig._ir.request import TOKEN_SPAN_DTYPE

#: The fields that are None or an object array with an entry for each row.
_OPTIONAL_ROW_FIELDS = "standard_error", "spans", "strings", "selected_ranges"


def pack_rows(rows: Iterable[Any]) -> Array:
    """Create an object array of shape (rows,) from arrays whose shapes may differ."""
    return np.fromiter(rows, object)


@dataclass(frozen=True, eq=False)
class RaggedLayout(Layout):
    """`values` and `data` are object arrays that hold, for each row, an array with one entry for each token.

    A row of `values` has shape (tokens, *outputs). A row of `data` has the tokenizer's token strings, and a row of
    `feature_names` has the substrings of the text that they cover. With ``per_token=True``, the output count may
    differ between rows, and `output_shape` is the largest.
    """

    #: For each row, a `TOKEN_SPAN_DTYPE` array of shape (tokens,); None if the tokenizer gives no character offsets.
    spans: Array | None = None
    #: For each row, an object array of the texts or messages that `spans` point into.
    strings: Array | None = None
    #: For each row, a `TEXT_RANGE_DTYPE` array of the spans that the call selected; None if it had no `spans`.
    selected_ranges: Array | None = None
    #: What the tokens have been merged into; None if they have not been.
    unit: TextUnit | None = None

    def _map_arrays(self, function: ArrayFunction, arrays: Array) -> Array:
        return pack_rows(map(function, arrays))

    def take_rows(self, indices: Array) -> Self:
        return replace(
            self,
            values=self.values[indices],
            data=self.data[indices],
            feature_names=[self.feature_names[index] for index in indices],
            **{name: array[indices] for name in _OPTIONAL_ROW_FIELDS if (array := getattr(self, name)) is not None},
        )

    def append_rows(self, others: Sequence[Self]) -> Self:
        parts = [self, *others]
        if len(units := dict.fromkeys(part.unit or "tokens" for part in parts)) > 1:
            raise ValueError(
                f"The explanations have values for {' and '.join(units)}; expected the same unit. Apply the same "
                "group() to each."
            )
        return replace(
            self,
            values=np.concatenate([part.values for part in parts]),
            data=np.concatenate([part.data for part in parts]),
            feature_names=[names for part in parts for names in part.feature_names],
            output_shape=max(part.output_shape for part in parts),
            **{name: _concatenate_field(parts, name) for name in _OPTIONAL_ROW_FIELDS},
        )

    def add_values(self, other: Self) -> Self:
        if not all(map(np.array_equal, self.data, other.data)):
            raise ValueError("The two explanations have different tokens; explain the same texts with one tokenizer.")
        for first, second in zip(self.values, other.values, strict=True):
            check_same_shape(first, second)
        ranges = self.selected_ranges
        if (
            ranges is None
            or other.selected_ranges is None
            or not all(map(np.array_equal, ranges, other.selected_ranges))
        ):
            ranges = None
        return replace(self, values=self.values + other.values, standard_error=None, selected_ranges=ranges)

    def group_features(self, groups: Groups) -> Layout:
        raise TypeError("groups is a dict, but texts have no features in common; pass 'words' to merge subword tokens.")

    def group_tokens(self, unit: TextUnit, *, has_remainder: bool) -> Self:
        if unit == self.unit:
            return self
        if self.unit is not None:
            raise ValueError(
                f"group({unit!r}) requires a value for each token, but this explanation is already grouped by "
                f"{self.unit!r}; call it on the explanation that the explainer returned."
            )
        if self.spans is None:
            raise ValueError(
                f"group({unit!r}) requires character offsets, which this tokenizer does not give; use a fast tokenizer."
            )
        return self._group_words() if unit == "words" else self._group_ranges(unit, has_remainder)

    def _group_ranges(self, unit: TextUnit, has_remainder: bool) -> Self:
        assert self.spans is not None
        if self.strings is None:
            raise ValueError(
                f"group({unit!r}) requires the texts, which this explanation does not contain; explain them again."
            )
        if unit == "spans" and self.selected_ranges is None:
            raise ValueError("group('spans') requires spans for every row; pass them as explainer(X, spans=[...]).")
        selected_ranges = [None] * len(self.spans) if self.selected_ranges is None else self.selected_ranges
        rows = [
            find_units(unit, strings, spans, ranges, has_remainder)
            for strings, spans, ranges in zip(self.strings, self.spans, selected_ranges, strict=True)
        ]
        errors = self.standard_error
        return replace(
            self,
            values=pack_rows(map(RowUnits.sum_values, rows, self.values)),
            data=pack_rows(row.texts for row in rows),
            feature_names=[row.substrings for row in rows],
            standard_error=None if errors is None else pack_rows(map(RowUnits.merge_standard_errors, rows, errors)),
            spans=pack_rows(row.spans for row in rows),
            unit=unit,
        )

    def _group_words(self) -> Self:
        assert self.spans is not None
        starts = [_find_word_starts(spans) for spans in self.spans]
        substrings = list(map(_join_substrings, self.feature_names, starts))
        errors = self.standard_error
        return replace(
            self,
            values=pack_rows(map(np.add.reduceat, self.values, starts)),
            data=pack_rows(map(_get_words, self.data, substrings, self.spans, starts)),
            feature_names=substrings,
            standard_error=None if errors is None else pack_rows(map(_merge_standard_errors, errors, starts)),
            spans=pack_rows(map(_merge_spans, self.spans, starts)),
            unit="words",
        )

    def compute_row_norms(self) -> Array:
        return np.array([np.abs(row).sum() for row in self.values])

    def compute_importance(self, weights: Array) -> pd.DataFrame:
        # The mean is over the occurrences of a token.
        tokens = self._list_tokens()
        token_weights = weights[self._list_row_indices()]
        weighted_values = pd.DataFrame(np.abs(self._concatenate_rows(self.values)) * token_weights[:, None])
        total_weights = pd.Series(token_weights).groupby(tokens, sort=False).sum()
        return weighted_values.groupby(tokens, sort=False).sum().div(total_weights, axis=0)[total_weights > 0]

    def find_top_candidates(self, k: int, sort_key: ArrayFunction) -> Entries:
        tokens = self._list_tokens()
        return Entries(self._list_row_indices(), tokens, tokens, self._concatenate_rows(self.values))

    def to_frame_columns(self, *, include_data: bool) -> FrameColumns:
        rows = self._list_row_indices()
        span_columns = {}
        if self.spans is not None:
            spans = np.concatenate([np.empty(0, TOKEN_SPAN_DTYPE), *self.spans])
            span_columns = {name: spans[name] for name in ("segment", "start", "end")}
        return FrameColumns(
            row_indices=rows,
            key_columns={"position": np.arange(len(rows)) - np.searchsorted(rows, rows)},
            value_names=["attribution"],
            values=self._concatenate_rows(self.values)[:, None],
            standard_error=None
            if self.standard_error is None
            else self._concatenate_rows(self.standard_error)[:, None],
            span_columns=span_columns,
            data=pd.DataFrame({"data": self._list_tokens()}) if include_data else None,
        )

    def to_shap_arguments(self, image: bool | None) -> dict[str, Any]:
        if image:
            raise ValueError("image=True needs one input whose rows have two or three axes, but got texts; omit it.")
        values = self._map_arrays(np.copy, self.values)
        return {"values": values, **shap_format.format_tokens(self.data, self.feature_names)}

    def _list_row_indices(self) -> Array:
        """Return the row index of every token."""
        return np.arange(len(self.data)).repeat([len(tokens) for tokens in self.data])

    def _list_tokens(self) -> Array:
        return np.concatenate([np.empty(0, object), *self.data])

    def _concatenate_rows(self, arrays: Array) -> Array:
        """Concatenate the rows of `values` or `standard_error` to shape (tokens, outputs)."""
        count = self.output_count
        return np.concatenate([np.empty((0, count)), *(row.reshape(len(row), count) for row in arrays)])


def _concatenate_field(layouts: Sequence[RaggedLayout], name: str) -> Any:
    """Concatenate the rows of the field `name`. Return None if it is None in any of `layouts`."""
    arrays = [getattr(layout, name) for layout in layouts]
    return None if any(array is None for array in arrays) else np.concatenate(arrays)


def _find_word_starts(spans: Array) -> Array:
    """Return the index of each word's first token. A special or template token counts as a word of its own."""
    is_same_word = (np.diff(spans["word"]) == 0) & (np.diff(spans["segment"]) == 0)
    is_continuation = is_same_word & (spans["segment"][1:] >= 0)
    return np.flatnonzero(np.r_[True, ~is_continuation])


def _join_substrings(substrings: list[str], starts: Array) -> list[str]:
    return list(np.add.reduceat(np.array(substrings, object), starts))


def _get_words(tokens: Array, substrings: list[str], spans: Array, starts: Array) -> Array:
    """Return each word as it appears in the text, without subword prefixes. Special tokens keep their strings."""
    words = np.array([substring.strip() or substring for substring in substrings], object)
    return np.where(spans["segment"][starts] < 0, tokens[starts], words)


def _merge_spans(spans: Array, starts: Array) -> Array:
    word_spans = spans[starts]
    word_spans["end"] = np.maximum.reduceat(spans["end"], starts)
    return word_spans


def _merge_standard_errors(errors: Array, starts: Array) -> Array:
    """Return NaN for words of several tokens, whose standard error would require the tokens' covariances."""
    word_errors = errors[starts]
    word_errors[np.diff(starts, append=len(errors)) > 1] = np.nan
    return word_errors
