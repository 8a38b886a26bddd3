"""Interception of the calls of torch modules."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

from torch import nn

#: Takes a module and a callable that runs it, with its hooks, on the intercepted arguments. Returns the call's result.
type CallHandler = Callable[[nn.Module, Callable[[], Any]], Any]

#: ``Module.__call__`` looks this method up on the instance. Unlike a hook, an override can skip the call.
_CALL_METHOD = "_call_impl"


@contextmanager
def intercept_calls(modules: Iterable[nn.Module], handler: CallHandler) -> Iterator[None]:
    """Pass this thread's calls of the distinct `modules` to `handler`."""
    thread = get_ident()

    def dispatch(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = partial(method, *args, **kwargs)
        return handler(module, run) if get_ident() == thread else run()

    overrides = [(module, vars(module).get(_CALL_METHOD)) for module in modules]
    try:
        for module, _ in overrides:
            vars(module)[_CALL_METHOD] = partial(dispatch, module, getattr(module, _CALL_METHOD))
        yield
    finally:
        for module, previous in overrides:
            vars(module).pop(_CALL_METHOD, None)
            if previous is not None:
                vars(module)[_CALL_METHOD] = previous
