"""The caller's end of a transfer. Each async_ or Async name has a blocking twin without it; see generate.py."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import stat
from asyncio import sleep as async_sleep
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from time import sleep
from typing import Protocol, TypeAlias, runtime_checkable

__all__ = ["AsyncSource", "Sink", "Source", "async_content", "async_sleep", "content", "opened", "sleep"]

PIECE = 256 << 10


@runtime_checkable
class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


Source: TypeAlias = bytes | os.PathLike[str] | Readable | Iterable[bytes]
AsyncSource: TypeAlias = Source | AsyncIterable[bytes]
Sink: TypeAlias = str | os.PathLike[str] | Writable


def content(source: Source) -> bytes | Iterator[bytes]:
    """Returns a request's body, which is read only as fast as it is sent."""
    if isinstance(source, str):
        raise TypeError("a str could be data or a file's name; pass bytes or a pathlib.Path")
    return bytes(source) if isinstance(source, bytes | bytearray | memoryview) else _pieces(source)


def _pieces(source: os.PathLike[str] | Readable | Iterable[bytes]) -> Iterator[bytes]:
    if isinstance(source, os.PathLike):
        with open(source, "rb") as file:
            yield from _pieces(file)
    elif isinstance(source, Readable):
        while piece := source.read(PIECE):
            yield piece
    else:
        yield from source


def async_content(source: AsyncSource) -> bytes | AsyncIterable[bytes]:
    if isinstance(source, AsyncIterable):
        return source
    body = content(source)
    return body if isinstance(body, bytes) else _in_thread(body)


async def _in_thread(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (piece := await asyncio.to_thread(lambda: next(pieces, None))) is not None:
        yield piece


@contextlib.contextmanager
def opened(sink: Sink) -> Iterator[Writable]:
    """Opens a sink. A regular file is replaced, keeping its permissions, only if the block raises no exception."""
    if not isinstance(sink, str | os.PathLike):
        yield sink
        return
    try:
        mode = os.stat(sink).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        with open(sink, "wb") as file:
            yield file
        return
    path = os.path.realpath(sink)
    part = os.path.join(os.path.dirname(path), ".wsfs-part-" + secrets.token_hex(8))
    try:
        with open(part, "xb") as file:
            if mode is not None:
                os.chmod(part, mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(part, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(part)
