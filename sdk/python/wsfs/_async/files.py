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
    """Accesses a guest's files with one user's permissions. A relative path starts where commands start."""

    def __init__(self, api: AsyncConnection, path: str, user: str | None = None) -> None:
        self._api, self._path, self._user = api, path, user

    def as_user(self, user: str | None) -> AsyncFiles:
        """Returns the files as another user: NAME or UID with an optional :GROUP, or None for the sandbox's own."""
        return AsyncFiles(self._api, self._path, user)

    def _query(self, path: str, mode: int | None = None, **more: Any) -> dict[str, Any]:
        return {"path": path, "user": self._user, "mode": None if mode is None else f"{mode:04o}", **more}

    async def read(self, path: str, *, offset: int = 0, length: int | None = None) -> bytes:
        """Returns a regular file, or a range of it. Unless `length` is given, the guest decides how much that is."""
        data = io.BytesIO()
        await self.download(path, data, offset=offset, length=length)
        return data.getvalue()

    async def download(self, path: str, to: _local.Sink, *, offset: int = 0, length: int | None = None) -> None:
        """Streams a regular file to an open file, or to a local path, which changes only once all data has arrived."""
        if length == 0:  # the API reads a length of 0 as "up to the end"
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
        """Writes text, bytes, or the content of a pathlib.Path, an open file or an iterable of bytes to a file.

        The file changes only once all data has arrived. By default it keeps its mode, and a new file gets 0o644.
        """
        when = mod_time and mod_time.astimezone(timezone.utc).isoformat()
        query = self._query(path, mode, mod_time=when, no_parents=not parents)
        source = data.encode() if isinstance(data, str) else data
        reply = await self._api.call("PUT", self._path, query=query, source=source, kind="transfer")
        return _wire.decode(FileInfo, reply)

    async def stat(self, path: str, *, follow: bool = True, missing_ok: bool = False) -> FileInfo:
        """With `missing_ok`, a missing file has the type "missing", and the path that a write would create."""
        query = self._query(path, no_follow=not follow, missing_ok=missing_ok)
        return _wire.decode(FileInfo, await self._api.call("GET", self._path + "/stat", query=query))

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except (NoFileError, NotDirectoryError):
            return False
        return True

    async def list(self, path: str = ".") -> AsyncGenerator[FileInfo, None]:
        """Yields a directory's entries, sorted by the bytes of their names, and fetches them page by page."""
        cursor = None
        while True:
            page = await self._api.call("GET", self._path + "/list", query=self._query(path, cursor=cursor))
            for entry in page["entries"] or ():
                yield _wire.decode(FileInfo, entry)
            if not (cursor := page.get("next")):
                return

    async def mkdir(self, path: str, *, mode: int | None = None, parents: bool = False) -> None:
        """Creates a directory. With `parents`, also creates missing parents, and accepts an existing directory."""
        query = self._query(path, mode, parents=parents)
        await self._api.call("POST", self._path + "/mkdir", query=query, repeatable=parents)

    async def remove(self, path: str, *, recursive: bool = False) -> None:
        await self._api.call("DELETE", self._path, query=self._query(path, recursive=recursive), kind="transfer")

    async def pack(self, path: str, to: _local.Sink, *, name: str | None = None) -> Summary:
        """Streams a tree as a tar archive, under the name `name`. The guest writes the archive, so do not trust it."""
        query = {**self._query(path), "as": name}
        return _wire.decode(Summary, await self._api.download(self._path + "/tree", query, to))

    async def unpack(self, path: str, archive: _local.AsyncSource, *, only: str | None = None) -> Summary:
        """Adds the members of a tar archive to a directory. `only`, if given, is the one top-level name allowed."""
        query = self._query(path, only=only)
        reply = await self._api.call("PUT", self._path + "/tree", query=query, source=archive, kind="transfer")
        return _wire.decode(Summary, reply)
