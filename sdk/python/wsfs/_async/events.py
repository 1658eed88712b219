"""Streams whose lines have cursors: a namespace's events, and a workspace's changes."""

from __future__ import annotations

import random
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from .. import _local, _wire
from ..errors import CallTimeoutError, DisconnectedError, LimitError, UnavailableError
from .connection import AsyncConnection

T = TypeVar("T")

# The seconds before a stream is opened again.
LEAST_WAIT, MOST_WAIT = 0.1, 5.0


async def resumable(
    api: AsyncConnection, kind: type[T], path: str, query: Mapping[str, Any], cursor: str | None, *, endless: bool
) -> AsyncGenerator[T, None]:
    """Yields each line, except a position that says nothing new.

    Once an endless stream has begun, it is opened again for as long as the failure may pass.
    """
    wait, begun, placed = LEAST_WAIT, False, False
    while True:
        try:
            async with api.open("GET", path, query={**query, "cursor": cursor}) as reply:
                async with aclosing(api.events(reply)) as lines:
                    async for line in lines:
                        is_position = line["type"] == "position"
                        repeated = is_position and placed and line["cursor"] == cursor
                        wait, begun, placed, cursor = LEAST_WAIT, True, placed or is_position, line["cursor"]
                        if not repeated:
                            yield _wire.decode(kind, line)
        except (CallTimeoutError, DisconnectedError, LimitError, UnavailableError):
            if not (endless and begun):
                raise
        if not endless:
            return
        await _local.async_sleep(wait * random.uniform(0.5, 1))
        wait = min(2 * wait, MOST_WAIT)
