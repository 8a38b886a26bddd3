"""The task that a worker runs on one partition."""

from collections.abc import Hashable
from copy import copy
from dataclasses import replace
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple

import cloudpickle
import pandas as pd

from unifiedig._binding import Binding
from unifiedig._explanation import Explanation, unwrap_explanation
from unifiedig._explanation.frame import build_frame
from unifiedig._inputs.containers import create_row_selector
from unifiedig._ir import Array
from unifiedig.dask._dtypes import ColumnConverter
from unifiedig.dask._partitions import restore_rows

# Dask may send the pickled explainer to an idle worker again, and unpickling it translates the whole model.
_load_explainer = lru_cache(maxsize=2)(cloudpickle.loads)
_load_lock = Lock()


class TaskConfig(NamedTuple):
    """The settings that all tasks of one call share."""

    #: The shape of one row if X is an array; None if X is a DataFrame or Series.
    row_shape: tuple[int, ...] | None
    #: By column name, a function that reverts Dask's dtype conversion.
    converters: dict[Hashable, ColumnConverter]
    #: The call's arguments that have one value for all rows.
    scalar_arguments: dict[str, Any]
    #: The names of the call's arguments that are Dask collections.
    partitioned_names: tuple[str, ...]
    include_integration_error: bool
    #: The row count of X if rows are paired with baselines by position; otherwise None.
    paired_row_count: int | None


def explain_partition(
    partition: Any, pickled_explainer: bytes, *argument_partitions: Any, config: TaskConfig, empty_result: pd.DataFrame
) -> pd.DataFrame:
    """Explain one partition of X. `argument_partitions` correspond to `config.partitioned_names`."""
    if not len(partition):
        return empty_result
    partition = partition.copy(deep=False)
    for column, convert in config.converters.items():
        partition[column] = convert(partition[column])

    with _load_lock:
        explainer = _load_explainer(pickled_explainer)
    if config.paired_row_count is not None:
        explainer = select_paired_baselines(explainer, partition.index.to_numpy(), config.paired_row_count)

    arguments = dict(zip(config.partitioned_names, argument_partitions, strict=True))
    explanation = explainer(restore_rows(partition, config.row_shape), **config.scalar_arguments, **arguments)
    return export_frame(explanation, partition.index, config)


def export_frame(explanation: Explanation, index: pd.Index | None, config: TaskConfig) -> pd.DataFrame:
    return build_frame(
        replace(unwrap_explanation(explanation), index=index),
        include_data=False,
        include_standard_error=True,
        include_integration_error=config.include_integration_error,
    )


def select_paired_baselines(explainer: Any, row_indices: Array, row_count: int | None) -> Any:
    """Copy a paired explainer with only the baselines of `row_indices`. If `row_count` is None, drop the weights."""
    binding = explainer._binding
    background = explainer.background
    weights = None if row_count is None else background.weights.reshape(row_count, -1)[row_indices].ravel()
    result = copy(explainer)
    result._binding = Binding(
        binding._model, create_row_selector(background.rows)(row_indices), weights, binding.options
    )
    return result
