"""Reads and writes the ZIP file of an archive."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from uuid import uuid4
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np

from unifiedig._archive.nodes import UnsupportedFeatureError
from unifiedig._archive.serialization import Decoder, encode_value

type FilePath = str | os.PathLike[str]

FORMAT_NAME = "unifiedig"
FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_ARRAYS = "arrays.bin"


def write_archive(path: FilePath, kind: str, content: Any) -> None:
    """Atomically write `content` to `path`. `kind`, such as "explanation", tells readers what it represents."""
    _require_path(path)
    arrays: list[np.ndarray] = []
    try:
        node = encode_value(content, arrays)
    except TypeError as error:
        raise TypeError(
            f"Cannot save the {kind}: {error}. Convert those feature values, index labels or class labels to strings, "
            "numbers or dates, and time zones to zoneinfo.ZoneInfo. Nothing was written."
        ) from None
    manifest = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "kind": kind, "content": node}

    with _open_atomically(path) as file, ZipFile(file, "w") as archive:
        archive.writestr(ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False, separators=(",", ":")))
        with archive.open(ZipInfo(_ARRAYS), "w", force_zip64=True) as stream:
            for array in arrays:
                stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def read_archive[T](path: FilePath, kind: str, build: Callable[[Any], T]) -> T:
    """Return ``build(content)`` for the archive at `path`.

    Raises
    ------
    ValueError
        If the file is not an intact archive of this `kind` and a known version, or if `build` rejects its content.
    """
    _require_path(path)
    prefix = f"Cannot load {os.fspath(path)!r}"
    with Path(path).open("rb") as file:
        try:
            return build(_read_content(file, kind))
        except UnsupportedFeatureError as error:
            raise ValueError(f"{prefix}: it uses {error}, from a later version of unifiedig. Upgrade it.") from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # zipfile, json, NumPy, pandas and SciPy each have their own exception types.
            raise ValueError(
                f"{prefix}: the file is truncated, damaged or not a unifiedig {kind} ({error}). Expected an "
                f"unmodified file written by {kind}.save(path)."
            ) from error


def _require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path is a {type(path).__name__}; expected the name of a local file, as a str or Path, as first argument."
        )


def _read_content(file: IO[bytes], kind: str) -> Any:
    file_size = file.seek(0, os.SEEK_END)
    with ZipFile(file) as archive:
        manifest = json.loads(archive.read(_get_member(archive, _MANIFEST, file_size)))
        if manifest.get("format") != FORMAT_NAME:
            raise ValueError(f"its format is {manifest.get('format')!r}")
        version = manifest.get("version")
        if type(version) is not int or version < 1:
            raise ValueError(f"its format version is {version!r}")
        if version > FORMAT_VERSION:
            raise UnsupportedFeatureError(f"format version {version}")
        if manifest["kind"] != kind:
            raise ValueError(f"its kind is {manifest['kind']!r}")

        member = _get_member(archive, _ARRAYS, file_size)
        with archive.open(member) as stream:
            decoder = Decoder(stream, member.file_size)
            content = decoder.decode_node(manifest["content"])
        # zipfile verifies the checksum when the last byte is read.
        if decoder.remaining_bytes:
            raise ValueError(f"{_ARRAYS} has {decoder.remaining_bytes} unused bytes")
    return content


def _get_member(archive: ZipFile, name: str, file_size: int) -> ZipInfo:
    """Return the entry `name`, after checking that reading it cannot yield more bytes than the file has."""
    member = archive.getinfo(name)
    if member.compress_type != ZIP_STORED:
        raise ValueError(f"{name} is compressed")
    if not member.file_size == member.compress_size <= file_size:
        raise ValueError(f"{name} declares {member.file_size} bytes in a file of {file_size}")
    return member


@contextmanager
def _open_atomically(path: FilePath) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path`, or the target of that link, if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path is {os.fspath(path)!r}, whose directory does not exist; create it first.")
    if target.exists() and not target.is_file():
        raise ValueError(f"path is {os.fspath(path)!r}, which is not a regular file; pass a file name.")
    temporary_path = target.with_name(f".{uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
