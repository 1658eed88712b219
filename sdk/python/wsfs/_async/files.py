"""The files of a running sandbox."""

from __future__ import annotations

import io
from collections.abc import AsyncGenerator
from datetime import datetime, timezone
from typing import Any

from .. import _local, _wire
from ..errors import NoFileError, NotDirectoryError
from ..models import FileInfo, Summary
from .connection import AsyncConnection


class AsyncFiles:
    """Reaches any file of a guest, with the rights of one user. A relative path starts where commands do."""

    def __init__(self, api: AsyncConnection, path: str, user: str | None = None) -> None:
        self._api, self._path, self._user = api, path, user

    def as_user(self, user: str | None) -> AsyncFiles:
        """Takes NAME or UID, with or without :GROUP, or None for the sandbox's own user."""
        return AsyncFiles(self._api, self._path, user)

    def _query(self, path: str, mode: int | None = None, **more: Any) -> dict[str, Any]:
        return {"path": path, "user": self._user, "mode": None if mode is None else f"{mode:04o}", **more}

    async def read(self, path: str, *, offset: int = 0, length: int | None = None) -> bytes:
        """Returns a regular file, or a range of it. The guest chooses how long it is, unless `length` is given."""
        data = io.BytesIO()
        await self.download(path, data, offset=offset, length=length)
        return data.getvalue()

    async def download(self, path: str, to: _local.Sink, *, offset: int = 0, length: int | None = None) -> None:
        """Streams a regular file to an open file, or to a local path, which changes only once all has come."""
        if length == 0:  # which the API takes for all the rest
            with _local.opened(to):
                await self.stat(path)
            return
        await self._api.download(self._path, self._query(path, offset=offset, length=length), to)

    async def write(
        self,
        path: str,
        data: str | _local.AsyncSource,
        *,
        mode: int | None = None,
        mod_time: datetime | None = None,
        parents: bool = True,
    ) -> FileInfo:
        """Makes a file hold text, bytes, or what a pathlib.Path, an open file or an iterable of bytes gives.

        The file changes only once all has come. By default it keeps its mode, or if new gets 0o644.
        """
        when = mod_time and mod_time.astimezone(timezone.utc).isoformat()
        query = self._query(path, mode, mod_time=when, no_parents=not parents)
        source = data.encode() if isinstance(data, str) else data
        reply = await self._api.call("PUT", self._path, query=query, source=source, kind="transfer")
        return _wire.decode(FileInfo, reply)

    async def stat(self, path: str, *, follow: bool = True, missing_ok: bool = False) -> FileInfo:
        """With `missing_ok`, a missing file has the type "missing", and the path that a write would make."""
        query = self._query(path, no_follow=not follow, missing_ok=missing_ok)
        return _wire.decode(FileInfo, await self._api.call("GET", self._path + "/stat", query=query))

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except (NoFileError, NotDirectoryError):
            return False
        return True

    async def list(self, path: str = ".") -> AsyncGenerator[FileInfo, None]:
        """Yields what a directory holds, in the order of the names' bytes, and fetches it page by page."""
        cursor = None
        while True:
            page = await self._api.call("GET", self._path + "/list", query=self._query(path, cursor=cursor))
            for entry in page["entries"] or ():
                yield _wire.decode(FileInfo, entry)
            if not (cursor := page.get("next")):
                return

    async def mkdir(self, path: str, *, mode: int | None = None, parents: bool = False) -> None:
        """With `parents`, makes those too, and accepts a directory that exists."""
        query = self._query(path, mode, parents=parents)
        await self._api.call("POST", self._path + "/mkdir", query=query, repeatable=parents)

    async def remove(self, path: str, *, recursive: bool = False) -> None:
        await self._api.call("DELETE", self._path, query=self._query(path, recursive=recursive), kind="transfer")

    async def pack(self, path: str, to: _local.Sink, *, name: str | None = None) -> Summary:
        """Streams a tree as a tar archive, in which it is called `name`. The guest writes that, so trust none of it."""
        query = {**self._query(path), "as": name}
        return _wire.decode(Summary, await self._api.download(self._path + "/tree", query, to))

    async def unpack(self, path: str, archive: _local.AsyncSource, *, only: str | None = None) -> Summary:
        """Adds the members of a tar archive to a directory. `only` is the one name that it may have at its top."""
        query = self._query(path, only=only)
        reply = await self._api.call("PUT", self._path + "/tree", query=query, source=archive, kind="transfer")
        return _wire.decode(Summary, reply)
