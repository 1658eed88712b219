"""A stream of bytes into a sandbox, over a WebSocket."""

from __future__ import annotations

import base64
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpcore

from ..errors import DisconnectedError, Error
from .connection import AsyncConnection

PIECE = 32 << 10  # of data in one frame, whose length then fits in two bytes
MAX_FRAME = 1 << 20
TEXT, BINARY, CLOSE = 1, 2, 8


class AsyncTunnel:
    """A connection whose two directions end separately. One thread or task may read while another writes."""

    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream
        self._frames = bytearray()  # received, and not yet decoded
        self._data = b""  # decoded, and not yet read
        self._got_end = self._sent_end = False

    async def read(self, size: int = PIECE) -> bytes:
        """Returns up to `size` bytes, or none at the end. A stream that was cut short raises DisconnectedError."""
        while not self._data and not self._got_end:
            if not self._decode():
                self._frames += await self._receive()
        data, self._data = self._data[:size], self._data[size:]
        return data

    async def write(self, data: bytes) -> None:
        """Sends all of `data`, as fast as the guest reads."""
        if self._sent_end:
            raise Error("the connection is closed for writing")
        for start in range(0, len(data), PIECE):
            await self._send(BINARY, data[start : start + PIECE])

    async def close_write(self) -> None:
        """Ends the data, and leaves the other direction open."""
        if not self._sent_end:
            self._sent_end = True
            await self._send(TEXT, b"end")

    def _decode(self) -> bool:
        """Takes the first frame, if all of it has arrived."""
        if len(self._frames) < 2:
            return False
        kind, size = self._frames[0] & 0xF, self._frames[1]
        start = {126: 4, 127: 10}.get(size, 2)
        if start > 2:
            size = int.from_bytes(self._frames[2:start], "big")
        if size > MAX_FRAME:
            raise Error("a message is too long to be snapd's")
        if len(self._frames) < start + size:
            return False
        if kind == CLOSE:
            raise DisconnectedError("the connection was reset")
        if kind == TEXT:
            self._got_end = True
        elif kind < CLOSE:
            self._data = bytes(self._frames[start : start + size])
        del self._frames[: start + size]
        return True

    async def _receive(self) -> bytes:
        try:
            if data := await self._stream.read(4 * PIECE):
                return data
        except httpcore.NetworkError as error:
            raise DisconnectedError(f"the connection was reset: {error!r}") from error
        raise DisconnectedError("the connection was reset")

    async def _send(self, kind: int, data: bytes) -> None:
        size, mask = len(data), secrets.token_bytes(4)
        length = bytes([0x80 | size]) if size < 126 else b"\xfe" + size.to_bytes(2, "big")
        masked = int.from_bytes(data, "big") ^ int.from_bytes((mask * (size // 4 + 1))[:size], "big")
        try:
            await self._stream.write(bytes([0x80 | kind]) + length + mask + masked.to_bytes(size, "big"))
        except httpcore.NetworkError as error:
            raise DisconnectedError(f"the connection was reset: {error!r}") from error


@asynccontextmanager
async def open_tunnel(api: AsyncConnection, path: str) -> AsyncIterator[AsyncTunnel]:
    """Leaving the block ends the data, or after an exception resets the connection."""
    key = base64.b64encode(secrets.token_bytes(16)).decode()
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": key}
    async with api.open("GET", path, headers=headers, kind="state") as reply:
        if reply.status_code != 101:
            raise Error(f"{api.url} answered {reply.status_code}, and not with a WebSocket")
        tunnel = AsyncTunnel(reply.extensions["network_stream"])
        yield tunnel
        with suppress(DisconnectedError):  # the guest has closed first
            await tunnel.close_write()
