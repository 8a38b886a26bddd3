"""A Numba compiler for functions that are only ever inlined into kernels.

Numba optimizes every function and generates its machine code, and does so again in each caller. For nested helpers that
is about half of a kernel's compilation time, and the results are never used.
"""

from typing import Any

from numba import _dynfunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):
    """Holds LLVM IR for callers to link."""

    def _optimize_functions(self, module: Any) -> None:
        """Optimize as Numba does, except for declarations, for each of which it would build a pass manager."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


def _create_entry_point(library: _LinkOnlyLibrary, descriptor: Any, environment: Any) -> Any:
    """Return the key by which Numba identifies a compiled function. It has no address, as for any helper."""
    library.finalize()
    return _dynfunc.make_function(descriptor.lookup_module(), descriptor.qualname, "", 0, environment, (library,))


class HelperCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx  # A copy for this compilation.
        context.get_executable = _create_entry_point
        self.state.library = _LinkOnlyLibrary(context.codegen(), function.__qualname__)
        return super().compile_extra(function)
