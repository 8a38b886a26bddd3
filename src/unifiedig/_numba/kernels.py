"""Numba decorators for kernels, with a disk cache that tolerates corruption."""

import pickle
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from zlib import crc32

from numba import config, njit
from numba.core.caching import (
    CompileResultCacheImpl,
    FunctionCache,
    InTreeCacheLocator,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
    ZipCacheLocator,
)
from numba.core.serialize import dumps
from numba.extending import register_jitable

from unifiedig._numba.helpers import HelperCompiler
from unifiedig._numba.signatures import share_signatures

if config.DISABLE_JIT:
    raise ImportError(
        "NUMBA_DISABLE_JIT is set, but Unified IG's kernels use vector instructions and only run compiled. "
        "Unset it, or set it to 0, before starting Python."
    )

_HELPER_OPTIONS = {
    "error_model": "numpy",
    "forceinline": True,
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": HelperCompiler,
}
#: Decorator for kernel helpers. Cast constant arguments: Numba compiles a specialization for each bare literal.
inline = njit(**_HELPER_OPTIONS)
#: Like `inline`, but the helper stays a plain Python function, which the CUDA compiler can compile too.
portable = register_jitable(**_HELPER_OPTIONS)


class _ReadOnlyLocatorMixin:
    """Accepts a directory that already has the kernel. Numba's locators skip one that is not writable."""

    @classmethod
    def from_function(cls: Any, function: Callable[..., Any], source_path: str) -> Any:
        if issubclass(cls, UserProvidedCacheLocator) and not config.CACHE_DIR:
            return None
        locator = cls(function, source_path)
        index_pattern = f"{Path(source_path).stem}.{function.__qualname__}-*.nbi"
        is_filled = any(Path(locator.get_cache_path()).glob(index_pattern))
        return locator if is_filled else super().from_function(function, source_path)  # type: ignore[misc]


def _compute_checksum(payload: bytes, codegen: Any) -> int:
    """Return a checksum of `payload`, the release and the processor.

    Numba's index does not cover a kernel's helpers, and processes that write at once can mix up its entries.
    """
    environment = import_module("unifiedig").__version__, codegen.magic_tuple()
    return crc32(payload, crc32(repr(environment).encode()))


class _ChecksummedCacheImpl(CompileResultCacheImpl):
    """Adds a checksum, since corrupt machine code may unpickle successfully and then crash the process."""

    _locator_classes = (
        *(
            type(locator.__name__, (_ReadOnlyLocatorMixin, locator), {})
            for locator in (UserProvidedCacheLocator, InTreeCacheLocator, UserWideCacheLocator)
        ),
        ZipCacheLocator,
    )

    def reduce(self, compiled: Any) -> tuple[int, bytes]:
        payload = dumps(super().reduce(compiled))
        return _compute_checksum(payload, compiled.codegen), payload

    def rebuild(self, target_context: Any, stored: tuple[int, bytes]) -> Any:
        checksum, payload = stored
        if _compute_checksum(payload, target_context.codegen()) != checksum:
            raise ValueError("The cached kernel is corrupt, or is for another release or processor.")
        return super().rebuild(target_context, pickle.loads(payload))


class _KernelCache(FunctionCache):
    """A kernel that cannot be loaded is compiled again, and one that cannot be saved still runs."""

    _impl_class = _ChecksummedCacheImpl

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # Unpickling corrupt bytes can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # Saving reads the index first, which may be corrupt and read-only.
            super().save_overload(signature, compiled)


def kernel(strided: Collection[str] = (), **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a serial, disk-cached kernel. It releases the GIL for `BlockExecutor`.

    `strided` names the parameters that take arrays of any layout. Callers must pass the others C-contiguous.
    A kernel called from Python must not return a named tuple: Numba crashes if Ctrl-C arrives during the class lookup.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
        share_signatures(compiled, strided)
        with suppress(RuntimeError):  # Without a writable cache directory, each process recompiles.
            compiled._cache = _KernelCache(function)
        return compiled

    return decorate
