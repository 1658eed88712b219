"""A snapshot type whose data never leaves the store."""

from __future__ import annotations

import io
import secrets
import time
from contextlib import suppress
from typing import Literal

from agents.sandbox.session import Dependencies
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec
from pydantic import Field

from .. import AsyncWorkspace, errors

_LABEL = "openai-agents"
_OURS_ONLY = "a SnapdSnapshot has no archive, so only SnapdSandboxClient can use it; try LocalSnapshotSpec"


class SnapdSnapshot(SnapshotBase):
    """Keeps a session's files in a workspace, and takes a snapshot of that at the end of each run.

    The workspace is the one that the options name, or else agents-ID. A new session with the same `id` continues there.
    """

    type: Literal["snapd"] = "snapd"
    keep: int = Field(default=1, ge=1)
    """How many of this ID's snapshots stay."""

    async def persist(self, data: io.IOBase, *, dependencies: Dependencies | None = None) -> None:
        raise TypeError(_OURS_ONLY)

    async def restore(self, *, dependencies: Dependencies | None = None) -> io.IOBase:
        raise TypeError(_OURS_ONLY)

    async def restorable(self, *, dependencies: Dependencies | None = None) -> bool:
        raise TypeError(_OURS_ONLY)


class SnapdSnapshotSpec(SnapshotSpec):
    """Gives each session a SnapdSnapshot of its own."""

    type: Literal["snapd"] = "snapd"
    keep: int = Field(default=1, ge=1)

    def build(self, snapshot_id: str) -> SnapshotBase:
        return SnapdSnapshot(id=snapshot_id, keep=self.keep)


async def taken(snapshot: SnapdSnapshot, workspace: AsyncWorkspace) -> list[str]:
    """Returns the names of the workspace snapshots that were taken for `snapshot`, the oldest first."""
    return [s.name for s in await workspace.snapshots() if s.labels.get(_LABEL) == snapshot.id]


async def take(snapshot: SnapdSnapshot, workspace: AsyncWorkspace) -> None:
    name = time.strftime("agents-%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(3)
    await workspace.snapshot(name, labels={_LABEL: snapshot.id})
    earlier = [other for other in await taken(snapshot, workspace) if other != name]
    for old in earlier[::-1][snapshot.keep - 1 :]:
        with suppress(errors.NotFoundError):
            await workspace.at(old).remove()
