"""A session's persist and hydrate, which the daemon does without a command in the guest."""

from __future__ import annotations

import copy
import io
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import IO, TypeVar

from agents.sandbox.errors import WorkspaceArchiveReadError, WorkspaceArchiveWriteError
from agents.sandbox.session.mount_lifecycle import with_ephemeral_mounts_removed

from .. import errors
from ._base import SessionPart
from ._errors import details
from ._files import pieces, spooled
from ._mounts import guest_manifest

T = TypeVar("T")

log = logging.getLogger(__package__)

# Other backends archive an empty workspace as one tar record of this size. A larger archive without members is
# probably a file of zeros from a failed copy, and must not empty the workspace.
EMPTY_ARCHIVE_BYTES = 10240


def _peek_size(source: Iterator[bytes], limit: int) -> tuple[Iterator[bytes], bool]:
    """Returns the same data as `source`, and whether it has at most `limit` bytes."""
    start = b""
    for piece in source:
        start += piece
        if len(start) > limit:
            return itertools.chain([start], source), False
    return iter([start]), True


class Archives(SessionPart):
    async def persist_workspace(self) -> io.IOBase:
        return await self._unmounted(lambda: spooled(self._persist), WorkspaceArchiveReadError)

    async def _persist(self, file: IO[bytes]) -> None:
        root, portable = self._workspace_root_path(), self.state.options.portable_archives
        roots = [root.as_posix()] if portable else None
        skip = sorted(path.as_posix() for path in self._persist_workspace_skip_relpaths())
        try:
            sandbox = self._machine.sandbox
            summary = await sandbox.persist(file, compression="none", portable=portable, roots=roots, skip=skip)
        except errors.Error as error:
            raise WorkspaceArchiveReadError(path=root, **details(error)) from error
        if summary.left_out.count:
            first = [f"{note.path}: {note.reason}" for note in summary.left_out.first]
            log.warning("the archive of %s leaves out %d files: %r", sandbox.name, summary.left_out.count, first)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        await self._unmounted(lambda: self._hydrate(data, merge=True), WorkspaceArchiveWriteError)

    async def _hydrate(self, data: io.IOBase, *, merge: bool) -> None:
        root = self._workspace_root_path()
        try:
            sandbox = self._machine.sandbox
            # As with tar, owners are kept only when root extracts.
            adopt = sandbox.info.user.partition(":")[0] not in ("", "0", "root")
            source, small = _peek_size(pieces(data, root), EMPTY_ARCHIVE_BYTES)
            done = await sandbox.hydrate(source, merge=merge, adopt=adopt, allow_empty=small)
        except errors.Error as error:
            message = f"cannot hydrate {root.as_posix()}: {error}"
            raise WorkspaceArchiveWriteError(path=root, message=message, **details(error)) from error
        if done.kept_is_workspace:  # a copy of a private workspace, which would otherwise outlive it
            try:
                await self._machine.api.workspace(done.kept).remove()
            except errors.Error as error:
                log.warning("the workspace %s, with what a hydrate replaced, stays: %s", done.kept, error)

    async def _unmounted(
        self,
        operation: Callable[[], Awaitable[T]],
        kind: type[WorkspaceArchiveReadError] | type[WorkspaceArchiveWriteError],
    ) -> T:
        """Runs an operation with the guest's own mounts removed, in the framework's order. Bucket mounts can stay."""
        view = copy.copy(self)
        view.state = self.state.model_copy(update={"manifest": guest_manifest(self.state.manifest)})
        return await with_ephemeral_mounts_removed(
            view,
            operation,
            error_path=self._workspace_root_path(),
            error_cls=kind,
            operation_error_context_key="snapshot_error_before_remount_corruption",
        )

    async def _terminate_ambiguous_mount_transition(self) -> None:
        # The framework would shut down, and lose a private workspace's unsaved files. The next start mounts again.
        await self._machine.sandbox.stop()
