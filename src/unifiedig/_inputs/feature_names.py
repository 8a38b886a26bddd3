"""Applies the `feature_names` option to the columns of a table."""

from collections.abc import Callable, Sequence

from unifiedig._ir.errors import format_names

NO_COLUMNS_ERROR = "feature_names names the columns of one table, but {}; omit feature_names."


def resolve_feature_names(
    feature_names: Sequence[str] | None,
    known_names: tuple[str, ...] | None,
    column_count: int,
    normalize_name: Callable[[str], str] = str,
) -> tuple[str, ...] | None:
    """Return the names of `column_count` columns. `known_names` come from the model or the background."""
    if feature_names is None:
        return known_names
    if len(feature_names) != column_count:
        raise ValueError(
            f"feature_names has {len(feature_names)} names but the model takes {column_count} columns; pass one name "
            "for each column."
        )
    if known_names and list(map(normalize_name, known_names)) != list(map(normalize_name, feature_names)):
        raise ValueError(
            f"feature_names is {format_names(list(feature_names))}, but the model or the background names the columns "
            f"{format_names(list(known_names))}. Omit feature_names, or pass these names in this order."
        )
    return tuple(map(str, feature_names))
