"""The calls that read files from the store, which workspaces and the history of sandboxes share."""

from __future__ import annotations

import itertools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from .. import _local, _wire
from ..models import StoredFile
from .connection import AsyncConnection

PAGE = 100_000


async def entries(api: AsyncConnection, route: str, query: dict[str, Any]) -> AsyncGenerator[StoredFile, None]:
    for skip in itertools.count(0, PAGE):
        page = await api.call("GET", route + "/files", query={**query, "skip": skip, "limit": PAGE})
        for entry in page or ():
            yield _wire.decode(StoredFile, entry)
        if len(page or ()) < PAGE:
            return


async def download(api: AsyncConnection, route: str, query: dict[str, Any], to: _local.Sink) -> None:
    with _local.opened(to) as file:
        async with api.open("GET", route + "/content", query=query, kind="transfer") as reply:
            async with aclosing(api.pieces(reply)) as pieces:
                async for piece in pieces:
                    file.write(piece)
