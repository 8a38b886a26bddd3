"""Groups texts of different lengths into padded batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from unifiedig._ir import Array


def group_rows(rows: Iterable[int], get_key: Callable[[int], Hashable]) -> list[Array]:
    """Partition `rows` into arrays of rows with equal keys, keeping their order."""
    groups = defaultdict(list)
    for row in rows:
        groups[get_key(row)].append(row)
    return list(map(np.array, groups.values()))


def group_by_length(row_ids: Array, lengths: Array, max_padding: float) -> list[Array]:
    """Partition `row_ids`, whose token counts are `lengths`, into ascending arrays of rows with similar lengths.

    In order of length, a row joins the last group unless that adds more than `max_padding` padding tokens to it.
    """
    order = np.argsort(lengths, kind="stable")
    starts = [0]
    for index, length_increase in enumerate(np.diff(lengths[order]), start=1):
        if length_increase * (index - starts[-1]) > max_padding:
            starts.append(index)
    return [np.sort(group) for group in np.split(row_ids[order], starts[1:])]


def stack_padded(arrays: Sequence[Array], fill_value: int) -> Array:
    """Stack `arrays`, padded at the end of their first axis to the longest."""
    stacked = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), fill_value, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked
