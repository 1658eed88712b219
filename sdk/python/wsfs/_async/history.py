"""The history of a sandbox's workspace."""

from __future__ import annotations

import io
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Literal

from .. import _local, _wire
from ..errors import InvalidArgumentError
from ..models import Change, Merged, Snapshot, StoredFile
from .archives import AsyncTree
from .merging import merge
from .stored import download, entries


class AsyncHistory(AsyncTree):
    """The calls of a sandbox that work on its snapshots. They see all that its jobs have written, and never wake it.

    Every sandbox has the snapshot "created". A path is relative to the workspace's root, or absolute as in the guest.
    A point is a snapshot's name, "checkpoint:NAME", or with `track_jobs` "before-job:ID" or "after-job:ID".
    """

    name: str

    async def sync(self) -> None:
        """Returns once the store has all that the jobs have written to the workspace."""
        await self._api.call("POST", self._path + "/sync", kind="state", repeatable=True)

    async def snapshot(self, name: str, *, labels: Mapping[str, str] | None = None) -> Snapshot:
        body = {"name": name, "labels": _wire.mapping(labels)}
        return _wire.decode(Snapshot, await self._api.call("POST", self._path + "/snapshots", json=body, kind="state"))

    async def snapshots(self, *, paths: Sequence[str] | None = None) -> list[Snapshot]:
        """Lists the snapshots, the oldest first. With `paths`, only those in which one of them changed."""
        query = {"path": _wire.strings("paths", paths)}
        reply = await self._api.call("GET", self._path + "/snapshots", query=query, kind="state" if paths else "call")
        return _wire.decode(list[Snapshot], reply)

    async def remove_snapshot(self, name: str) -> None:
        await self._api.call("DELETE", self._path + _wire.route("snapshots", name), kind="state")

    async def restore(self, snapshot: str, *, paths: Sequence[str] | None = None) -> str:
        """Restores a point, or only its `paths`, and returns the name of a new snapshot that keeps what was replaced.

        That may be empty if nothing differed. Of a checkpoint, only the workspace's files come back.
        """
        body = {"snapshot": snapshot, "paths": _wire.strings("paths", paths)}
        return str((await self._api.call("POST", self._path + "/restore", json=body, kind="state"))["kept"])

    async def restore_before_job(self, job: str, *, paths: Sequence[str] | None = None) -> str:
        """Is `restore` to the start of the job with this ID. The sandbox needs `track_jobs`."""
        body = {"before_job": job, "paths": _wire.strings("paths", paths)}
        return str((await self._api.call("POST", self._path + "/restore", json=body, kind="state"))["kept"])

    async def merge(
        self,
        source: str | AsyncHistory,
        *,
        prefer: Literal["from", "into"] | None = None,
        paths: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        base: str | None = None,
        dry_run: bool = False,
    ) -> Merged:
        """Brings in what the sandbox `source` changed since the common ancestor. Conflicts raise MergeConflictError."""
        name = source if isinstance(source, str) else source.name
        return await merge(self._api, self._path, name, prefer, paths, exclude, base, dry_run)

    async def diff(
        self,
        to: str | AsyncHistory | None = None,
        *,
        since: str | None = None,
        job: str | None = None,
        paths: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        patch: bool = False,
        stat: bool = False,
        limit: int | None = None,
    ) -> list[Change]:
        """Returns what the sandbox has changed since it was made, or `since` a point.

        With `to`, a sandbox or "SANDBOX@POINT", it returns what changed from this sandbox to that. With `job`
        and `track_jobs`, it returns what changed while that job ran. The other keywords are those of a
        workspace's `diff`.
        """
        query = {**_ends(since, to, job), **_wire.diff_query(paths, exclude, patch, stat, limit)}
        return _wire.decode(list[Change], await self._api.call("GET", self._path + "/diff", query=query, kind="state"))

    async def changes(
        self,
        to: str | AsyncHistory | None = None,
        *,
        since: str | None = None,
        job: str | None = None,
        paths: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        patch: bool = False,
        stat: bool = False,
        limit: int | None = None,
    ) -> AsyncGenerator[Change, None]:
        """Yields the changes of `diff` as they arrive, for a list of any length. A list that is cut short raises."""
        query = {**_ends(since, to, job), **_wire.diff_query(paths, exclude, patch, stat, limit)}
        async with aclosing(self._api.array(self._path + "/diff", query)) as items:
            async for item in items:
                yield _wire.decode(Change, item)

    def list_at(self, point: str | None, path: str = "/") -> AsyncGenerator[StoredFile, None]:
        """Yields a directory's entries at a point, or with None as they are now. "/" is the workspace's root."""
        return entries(self._api, self._path + "/history", _at(point, path))

    async def read_at(self, point: str | None, path: str, *, limit: int | None = None) -> bytes:
        """Returns a regular file, or at most its first `limit` bytes. The point and path are as for `list_at`."""
        data, query = io.BytesIO(), {**_at(point, path), "limit": _wire.positive("limit", limit)}
        await download(self._api, self._path + "/history", query, data)
        return data.getvalue()

    async def download_at(self, point: str | None, path: str, to: _local.Sink) -> None:
        """Streams the file of `read_at` to an open file, or to a local path."""
        await download(self._api, self._path + "/history", _at(point, path), to)


def _at(point: str | None, path: str) -> dict[str, str | None]:
    if point == "":
        raise InvalidArgumentError("the point is empty; None means now")
    return {"at": point, "path": path}


def _ends(since: str | None, to: str | AsyncHistory | None, job: str | None) -> dict[str, str | None]:
    if "" in (since, to, job):
        raise InvalidArgumentError("a name is empty; None leaves it out")
    return {"from": since, "to": to.name if isinstance(to, AsyncHistory) else to, "job": job}
