"""Resolves the argument of `Explanation.group` to a mapping from features to groups."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from scipy import sparse

from unifiedig._ir import Array, Matrix, format_names

#: From each group's name to the names or indices of its features.
type Groups = Mapping[str, Sequence[str | int]]


class Grouping(NamedTuple):
    """The features of a grouped result: the groups, and the original features that are in no group."""

    names: list[str]
    #: A CSR array of shape (original features, new features) that is 1 where a new feature includes an original one.
    matrix: Matrix
    #: For each new feature, the index of its first original feature.
    first_members: Array
    #: From the index of each new feature that has several members to their sorted original indices.
    merged_members: dict[int, Array]
    #: The indices of the new features that are sums, including those from an earlier grouping.
    group_indices: tuple[int, ...]


def resolve_groups(groups: Groups, names: Sequence[str], group_indices: tuple[int, ...]) -> Grouping:
    """Validate `groups` and put each group at the index of its first member.

    Parameters
    ----------
    groups : mapping
        As passed to `Explanation.group`.
    names : sequence of str
        The names of the original features.
    group_indices : tuple of int
        The indices of the original features that are already sums.
    """
    members_by_group = _find_members(groups, names)
    new_names = list(names)
    first_member_of = np.arange(len(names))
    for name, members in members_by_group.items():
        first_member_of[members] = members[0]
        new_names[members[0]] = name

    first_members, new_index_of = np.unique(first_member_of, return_inverse=True)
    new_names = [new_names[index] for index in first_members]
    if duplicates := [name for name, count in Counter(new_names).items() if count > 1]:
        raise ValueError(f"{format_names(duplicates)} would name both a group and another feature; rename the group.")

    matrix = sparse.csr_array((np.ones(len(names)), (np.arange(len(names)), new_index_of)))
    merged_members = {
        int(new_index_of[members[0]]): np.sort(members) for members in members_by_group.values() if len(members) > 1
    }
    sums = {*merged_members, *(int(new_index_of[index]) for index in group_indices)}
    return Grouping(new_names, matrix, first_members, merged_members, tuple(sorted(sums)))


def _find_members(groups: Groups, names: Sequence[str]) -> dict[str, Array]:
    """Return the feature indices of each group."""
    index_by_name = {name: index for index, name in enumerate(names)}

    def find_index(feature: str | int, group: str) -> int:
        if str(feature) in index_by_name:
            return index_by_name[str(feature)]
        if isinstance(feature, Integral) and 0 <= feature < len(names):
            return int(feature)
        raise ValueError(
            f"Group {group!r} lists {feature!r}, which is not a feature; use one of {format_names(names)}."
        )

    members_by_group = {}
    for group, features in groups.items():
        members = [find_index(feature, group) for feature in ([features] if isinstance(features, str) else features)]
        if not members:
            raise ValueError(f"Group {group!r} is empty; list at least one feature, or remove the group.")
        members_by_group[str(group)] = np.array(members)

    counts = Counter(index for members in members_by_group.values() for index in members)
    if duplicates := [names[index] for index, count in counts.items() if count > 1]:
        raise ValueError(
            f"groups lists {format_names(duplicates)} more than once; put each feature in at most one group."
        )
    return members_by_group
