"""Exceptions that higher layers handle, and helpers for messages."""

import warnings
from collections.abc import Sequence
from pathlib import Path

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class RejectedModelError(TypeError):
    """An adapter rejects this model on purpose. Only ``fallback="black_box"`` can explain it.

    The registry propagates any other `TypeError`, which indicates invalid input or a bug.
    """


class UnsupportedModelError(RejectedModelError):
    """No adapter supports this model. Any fallback may, if the user enabled one."""


class ColumnError(ValueError):
    """An invalid input column. The input layer catches it and adds the argument and column names."""

    def __init__(self, column_index: int, problem: str) -> None:
        super().__init__(column_index, problem)
        self.column_index = column_index
        self.problem = problem

    def __str__(self) -> str:
        return f"column {self.column_index} {self.problem}"


_MAX_LISTED_NAMES = 20


def format_names(names: Sequence[object]) -> str:
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + suffix


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning attributed to the first caller outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
