"""What the encoder and the decoder share."""

from collections.abc import Callable
from typing import Any, NamedTuple


class UnsupportedFeatureError(Exception):
    """An archive uses a version, node type, layout or field that this release does not implement."""


class Codec(NamedTuple):
    """Converts the values of one node type to and from a sequence of simpler values.

    A released tag and the meaning of its arguments never change; add a new tag instead.
    """

    tag: str
    #: The exact types that it encodes. A subclass could have state that would be lost.
    types: tuple[type, ...]
    get_arguments: Callable[[Any], Any]
    #: Called as ``build(*arguments)``. The arguments come from a file, so it must not allocate by a declared size.
    build: Callable[..., Any]
