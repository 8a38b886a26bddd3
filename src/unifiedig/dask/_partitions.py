"""Converts Dask arrays to frames and back, and partitions the arguments of a call like X."""

from functools import partial
from typing import Any

import dask.array as da
import dask.dataframe as dd

from unifiedig._inputs.alignment import align_rows


def partition_like(X: Any, collection: Any, name: str) -> Any:
    """Convert `collection`, the argument called `name`, to a Dask DataFrame or Series with the partitions of X."""
    if isinstance(collection, da.Array) and isinstance(X, da.Array):
        if len(collection) != len(X):
            raise ValueError(f"{name} has {len(collection)} entries but X has {len(X)} rows; pass one for each row.")
        return convert_array_to_frame(collection.rechunk({0: X.chunks[0]}))
    if _count_partitions(collection) != _count_partitions(X):
        raise ValueError(
            f"{name} has {_count_partitions(collection)} partitions but X has {_count_partitions(X)}; select both from "
            "one Dask DataFrame."
        )
    if isinstance(collection, da.Array):
        return dd.from_dask_array(collection, index=X.index)
    if isinstance(X, da.Array):
        return collection
    return dd.map_partitions(partial(_align_partition, name=name), X, collection, meta=collection._meta)


def _align_partition(partition: Any, argument_partition: Any, *, name: str) -> Any:
    """Order the rows of `argument_partition` by the labels of `partition`. Dask pairs partitions only by position."""
    return align_rows(argument_partition, partition.index, f"A partition of {name}", "the same partition of X")


def _count_partitions(collection: Any) -> int:
    return collection.numblocks[0] if isinstance(collection, da.Array) else collection.npartitions


def convert_array_to_frame(array: Any) -> Any:
    """Convert a Dask array to a Dask DataFrame of flattened rows, or to a Series if it has one axis."""
    array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    return dd.from_dask_array(array.reshape(len(array), -1) if array.ndim > 2 else array)


def restore_rows(partition: Any, row_shape: tuple[int, ...] | None) -> Any:
    """Invert `convert_array_to_frame` for one partition. If `row_shape` is None, X was not an array."""
    return partition if row_shape is None else partition.to_numpy().reshape(len(partition), *row_shape)
