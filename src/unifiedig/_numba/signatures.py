"""Keeps a kernel to one signature for each dtype, whatever the flags and strides of its array arguments."""

from collections.abc import Collection
from inspect import signature
from typing import Any

from numba import types
from numba.core.compiler_lock import global_compiler_lock


def share_signatures(dispatcher: Any, strided: Collection[str]) -> None:
    """Make `dispatcher` run read-only arrays, and any layout of the parameters in `strided`, with the same code.

    Numba would compile again for each combination. The layout of a slice depends on its shape, and so on the request.
    """
    is_strided = [name in strided for name in signature(dispatcher.py_func).parameters]
    compile_exactly = dispatcher._compile_for_args
    aliases = set()

    def compile_for_arguments(*arguments: Any) -> Any:
        actual = tuple(map(dispatcher.typeof_pyval, arguments))
        general = tuple(map(_generalize_type, actual, is_strided))
        if general == actual:
            return compile_exactly(*arguments)
        with global_compiler_lock:
            entry_point = dispatcher.compile(general)
            if actual not in aliases:
                aliases.add(actual)
                dispatcher._insert([numba_type._code for numba_type in actual], entry_point, False)
        return entry_point

    dispatcher._compile_for_args = compile_for_arguments


def _generalize_type(numba_type: Any, is_strided: bool) -> Any:
    if isinstance(numba_type, types.Array):
        return numba_type.copy(layout="A" if is_strided else numba_type.layout, readonly=False)
    if isinstance(numba_type, types.BaseNamedTuple):
        field_types = [_generalize_type(field_type, is_strided) for field_type in numba_type]
        return types.BaseTuple.from_types(field_types, numba_type.instance_class)
    return numba_type
