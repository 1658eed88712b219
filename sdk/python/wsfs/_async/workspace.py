"""Workspaces and their history."""

from __future__ import annotations

import io
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal

from .. import _local, _wire
from ..errors import ConflictError
from ..models import Change, Merged, Snapshot, StoredFile, Transferred
from .archives import AsyncTree
from .connection import AsyncConnection
from .merging import merge, restore_paths
from .stored import download, entries


class AsyncWorkspace(AsyncTree):
    """A workspace, or as WORKSPACE@SNAPSHOT one of its snapshots. A sandbox on this daemon may be using it."""

    def __init__(self, api: AsyncConnection, name: str) -> None:
        super().__init__(api, _wire.route("workspaces", name))
        self.name = name

    def __repr__(self) -> str:
        return f"<AsyncWorkspace {self.name}>"

    def at(self, snapshot: str) -> AsyncWorkspace:
        return AsyncWorkspace(self._api, f"{self.name}@{snapshot}")

    async def snapshot(self, name: str, *, labels: Mapping[str, str] | None = None) -> Snapshot:
        body = {"name": name, "labels": _wire.mapping(labels)}
        return _wire.decode(Snapshot, await self._api.call("POST", self._path + "/snapshots", json=body, kind="state"))

    async def snapshots(self, *, paths: Sequence[str] | None = None) -> list[Snapshot]:
        """Lists the workspace's snapshots, the oldest first. With `paths`, only those in which one of them changed."""
        query = {"path": _wire.strings("paths", paths)}
        reply = await self._api.call("GET", self._path + "/snapshots", query=query, kind="state" if paths else "call")
        return _wire.decode(list[Snapshot], reply)

    async def restore(self, snapshot: str) -> str:
        """Restores a snapshot, and returns the name of a new snapshot that keeps the files that were replaced."""
        reply = await self._api.call("POST", self._path + "/restore", json={"snapshot": snapshot}, kind="state")
        return str(reply["kept"])

    async def restore_paths(self, snapshot: str, paths: Sequence[str]) -> Merged:
        """Restores only these paths, each with all beneath it. What the snapshot lacks there is removed."""
        return await restore_paths(self._api, self._path, snapshot, paths)

    async def merge(
        self,
        source: str | AsyncWorkspace,
        *,
        prefer: Literal["from", "into"] | None = None,
        paths: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        base: str | None = None,
        dry_run: bool = False,
    ) -> Merged:
        """Brings in what `source` has changed since the common ancestor. Conflicts raise MergeConflictError."""
        name = source if isinstance(source, str) else source.name
        return await merge(self._api, self._path, name, prefer, paths, exclude, base, dry_run)

    async def remove_ancestors(self) -> None:
        """Deletes the trees that the workspace keeps for merges, which may then need a `base`."""
        await self._api.call("DELETE", self._path + "/ancestors", kind="state")

    async def fork(self, name: str, *, unrelated: bool = False) -> AsyncWorkspace:
        """Makes a workspace that shares this one's data. An `unrelated` one keeps no ancestors."""
        body = {"name": name, "unrelated": True} if unrelated else {"name": name}
        await self._api.call("POST", self._path + "/fork", json=body, kind="state")
        return AsyncWorkspace(self._api, name)

    async def diff(
        self,
        to: str | AsyncWorkspace,
        *,
        paths: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        patch: bool = False,
        stat: bool = False,
        limit: int | None = None,
    ) -> list[Change]:
        """Returns what changed from this to another workspace or snapshot.

        `stat` and `patch` compare file by file and count lines. With `patch`, each change has its part of a patch
        that `git apply` accepts. `exclude` takes gitignore patterns. It stops after `limit` changes.
        """
        query = {"to": to if isinstance(to, str) else to.name, **_wire.diff_query(paths, exclude, patch, stat, limit)}
        return _wire.decode(list[Change], await self._api.call("GET", self._path + "/diff", query=query, kind="state"))

    async def changes(
        self,
        to: str | AsyncWorkspace,
        *,
        paths: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        patch: bool = False,
        stat: bool = False,
        limit: int | None = None,
    ) -> AsyncGenerator[Change, None]:
        """Yields the changes of `diff` as they arrive, for a list of any length. A list that is cut short raises."""
        query = {"to": to if isinstance(to, str) else to.name, **_wire.diff_query(paths, exclude, patch, stat, limit)}
        async with aclosing(self._api.array(self._path + "/diff", query)) as items:
            async for item in items:
                yield _wire.decode(Change, item)

    async def remove(self) -> None:
        """Deletes the workspace with all its snapshots, or the one snapshot that this names."""
        await self._api.call("DELETE", self._path, kind="state")

    async def read(self, path: str, *, limit: int | None = None) -> bytes:
        """Returns a regular file, or at most its first `limit` bytes."""
        data = io.BytesIO()
        await download(self._api, self._path, {"path": path, "limit": _wire.positive("limit", limit)}, data)
        return data.getvalue()

    async def download(self, path: str, to: _local.Sink) -> None:
        """Streams a regular file to an open file, or to a local path, which changes only once all data has arrived."""
        await download(self._api, self._path, {"path": path}, to)

    async def import_from(
        self, url: str, *, path: str | None = None, delete: bool = False, force: bool = False, dry_run: bool = False
    ) -> Transferred:
        """Imports the changed objects beneath s3://BUCKET/PREFIX. Conflicts raise ConflictError, after the rest."""
        return await self._transfer("/import", url=url, path=path, delete=delete, force=force, dry_run=dry_run)

    async def export_to(
        self, url: str, *, path: str | None = None, delete: bool = False, force: bool = False, dry_run: bool = False
    ) -> Transferred:
        """Copies the changed files to objects beneath s3://BUCKET/PREFIX. Conflicts are as for `import_from`."""
        return await self._transfer("/export", url=url, path=path, delete=delete, force=force, dry_run=dry_run)

    async def _transfer(self, action: str, **query: Any) -> Transferred:
        result = _wire.decode(Transferred, await self._api.call("POST", self._path + action, query=query, kind="bulk"))
        if result.conflicts.count:
            error = ConflictError(f"conflicts were left as they are ({result.conflicts.count}); see .result, or force")
            error.result = result
            raise error
        return result

    def list(self, path: str = "/") -> AsyncGenerator[StoredFile, None]:
        """Yields a directory's entries. Beyond 100,000 of them, only a snapshot's listing is consistent."""
        return entries(self._api, self._path, {"path": path})
