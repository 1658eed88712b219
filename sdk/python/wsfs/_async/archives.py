"""Persist and hydrate, which sandboxes and workspaces share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from .. import _local, _wire
from ..models import Hydrated, Limits, Summary
from .connection import AsyncConnection


class AsyncTree:
    def __init__(self, api: AsyncConnection, path: str) -> None:
        self._api, self._path = api, path

    async def persist(
        self,
        to: _local.Sink,
        *,
        compression: str | None = None,
        portable: bool = False,
        roots: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        exclude_from: str | os.PathLike[str] | None = None,
        skip: Sequence[str] | None = None,
        keep_unfinished: bool = False,
        limits: Limits | None = None,
    ) -> Summary:
        """Writes a tar archive of the workspace at one point in time.

        `to` is an open file, a local path or s3://BUCKET/KEY. A local path changes only once the whole archive has
        arrived, and the daemon writes to S3 with its own credentials. `compression` is "zstd", "gzip" or "none".
        `exclude_from` is a local file of gitignore patterns, which come before those of `exclude`.
        """
        query = {
            "compression": compression,
            "portable": portable,
            "root": _wire.strings("roots", roots),
            "exclude": _wire.strings("exclude", exclude),
            "exclude_from": None if exclude_from is None else Path(exclude_from).read_bytes(),
            "skip": _wire.strings("skip", skip),
            "keep_unfinished": keep_unfinished,
            **asdict(limits or Limits()),
        }
        if isinstance(to, str) and to.startswith("s3://"):
            reply = await self._api.call("POST", self._path + "/persist", query={**query, "url": to}, kind="bulk")
        else:
            reply = await self._api.download(self._path + "/archive", query, to)
        return _wire.decode(Summary, reply)

    async def hydrate(
        self,
        archive: str | _local.AsyncSource,
        *,
        merge: bool = False,
        strict: bool = False,
        sha256: str | None = None,
        strip_components: int | None = None,
        owner: str | None = None,
        adopt: bool = False,
        allow_empty: bool = False,
        allow_unterminated: bool = False,
        limits: Limits | None = None,
    ) -> Hydrated:
        """Makes the workspace match a tar archive, or with `merge` adds to it. An invalid archive changes nothing.

        `archive` is bytes, an open file, an iterable of bytes, a local path, or s3://BUCKET/KEY, which the daemon
        reads with its own credentials. `owner` is UID:GID. `allow_empty` lets an empty archive replace the tree.
        `allow_unterminated` accepts an archive without its end marker, which may be truncated.
        """
        query = {
            "merge": merge,
            "strict": strict,
            "sha256": sha256,
            "strip_components": strip_components,
            "owner": owner,
            "adopt": adopt,
            "allow_empty": allow_empty,
            "allow_unterminated": allow_unterminated,
            **asdict(limits or Limits()),
        }
        if isinstance(archive, str) and archive.startswith("s3://"):
            reply = await self._api.call("POST", self._path + "/hydrate", query={**query, "url": archive}, kind="bulk")
        else:
            source = Path(archive) if isinstance(archive, str) else archive
            reply = await self._api.call("PUT", self._path + "/archive", query=query, source=source, kind="transfer")
        return _wire.decode(Hydrated, reply)
