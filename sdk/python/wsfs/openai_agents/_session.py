"""A session's start and end, and its ports."""

from __future__ import annotations

import logging
from contextlib import aclosing
from pathlib import Path

from agents.sandbox.errors import ExposedPortUnavailableError, SnapshotPersistError, WorkspaceStopError
from agents.sandbox.materialization import MaterializationResult
from agents.sandbox.session import manifest_ops
from agents.sandbox.snapshot import NoopSnapshot
from agents.sandbox.types import ExposedPortEndpoint

from .. import errors
from ..errors import _warn
from . import _snapshot
from ._accounts import account_script
from ._archives import Archives
from ._commands import Commands
from ._errors import details, start_error
from ._files import Files
from ._machine import remove_own_workspace
from ._mounts import guest_manifest, guest_mounts
from ._snapshot import SnapdSnapshot

log = logging.getLogger(__package__)

# A marker on the root disk. It shows that a start succeeded, even if the saved state is older than that start.
STARTED = "/.agents-session-started"


class Session(Commands, Files, Archives):
    _unsaved = False
    """The last save failed, and the sandbox has the only copy."""

    _filling = False
    """A start has begun to fill the workspace, and has not ended."""

    @property
    def _started_here(self) -> bool:
        return self._machine.acquired and self._machine.sandbox.id == self.state.sandbox_id

    async def running(self) -> bool:
        """False also before `start`, and if the daemon does not answer, so that the framework calls `start`."""
        try:
            return self._started_here and not self._machine.booted and await self._machine.running()
        except errors.Error:
            return False

    async def _ensure_backend_started(self) -> None:
        await self._machine.acquire(self.state)
        if self._machine.booted or not self._started_here:
            self._forget(*self.state.processes)

    async def _start_workspace(self) -> None:
        """Fills a new workspace. Unlike the framework's version, it deletes nothing from one that has survived.

        A new session on a named workspace applies its manifest, unless its snapshot has been taken before.
        """
        machine, snapshot = self._machine, self.state.snapshot
        self._filling = True
        if machine.booted or not self._started_here:
            await self.provision_manifest_accounts()
        if await self._survived():
            if machine.booted:
                for mount, path in guest_mounts(self.state.manifest):
                    await mount.mount_strategy.restore_after_snapshot(mount, self, path)
        elif await self._has_archive():
            with await snapshot.restore(dependencies=self.dependencies) as archive:
                await self._hydrate(archive, merge=self.state.durable)
            await self._apply_manifest(only_ephemeral=True)
        else:
            await self._apply_manifest(provision_accounts=False)
        if not self._started_here:
            await machine.sandbox.files.as_user("0").write(STARTED, b"")

    async def _has_archive(self) -> bool:
        snapshot = self.state.snapshot
        if isinstance(snapshot, SnapdSnapshot) or self.state.on_bucket:
            return False
        return await snapshot.restorable(dependencies=self.dependencies)

    async def _survived(self) -> bool:
        """Whether the workspace is from an earlier run, and so at least as new as any snapshot of it."""
        machine, state = self._machine, self.state
        if machine.made_workspace:
            return False
        if self._started_here or state.sandbox_id and state.durable and machine.made:
            return True
        if not machine.made and await machine.sandbox.files.exists(STARTED):
            return True
        if isinstance(state.snapshot, SnapdSnapshot):
            if await _snapshot.taken(state.snapshot, machine.api.workspace(str(state.workspace))):
                return True
        # The marker is gone if the root disk was replaced or lost. Then only the files show an earlier run.
        used = bool(state.sandbox_id) or await self._has_archive()
        return used and (state.durable or machine.booted) and await self._has_files()

    async def _has_files(self, directory: Path = Path()) -> bool:
        """Whether there is anything besides mount points and their parent directories."""
        mounts, files = self._mount_relpaths_within_workspace(), self._machine.sandbox.files.as_user("0")
        async with aclosing(files.list((self._workspace_root_path() / directory).as_posix())) as entries:
            async for entry in entries:
                path = directory / entry.name
                leads = any(path in mount.parents for mount in mounts)
                if path not in mounts and (not leads or await self._has_files(path)):
                    return True
        return False

    async def _after_start(self) -> None:
        self.state.sandbox_id, self._filling = self._machine.sandbox.id, False
        self._machine.settle()

    async def _after_start_failed(self) -> None:
        """Cleans up after a failed start, since no `async with` will."""
        machine = self._machine
        try:
            if machine.made and machine.acquired:
                _warn(machine.sandbox.name, await machine.sandbox.remove())
                if machine.made_workspace:
                    await remove_own_workspace(machine.api, self.state)
                await machine.release(keep=False)
                machine.settle()
            elif self.state.options.pause_on_exit:
                await machine.release(keep=True)
        except errors.Error as error:
            log.warning("sandbox %s stays after its failed start: %s", self.state.sandbox_name, error)

    def _wrap_start_error(self, error: Exception) -> Exception:
        return start_error(error, self._workspace_root_path()) if isinstance(error, errors.Error) else error

    async def provision_manifest_accounts(self) -> None:
        if script := account_script(self.state.manifest):
            await self._machine.sandbox.exec(script, user="0", cwd="/", check=True)

    async def _apply_manifest(
        self, *, only_ephemeral: bool = False, provision_accounts: bool = True
    ) -> MaterializationResult:
        if provision_accounts and not only_ephemeral:
            await self.provision_manifest_accounts()
        manifest = guest_manifest(self.state.manifest)
        return await manifest_ops.apply_manifest(
            self, manifest=manifest, only_ephemeral=only_ephemeral, provision_accounts=False
        )

    async def _before_stop(self) -> None:
        if not self.state.options.pause_on_exit:
            await self.pty_terminate_all()

    async def _persist_snapshot(self) -> None:
        machine, snapshot = self._machine, self.state.snapshot
        # A cancelled start has applied only part of the manifest, which must not be saved as if it were complete.
        if not machine.acquired or self.state.on_bucket or (self._filling and machine.made):
            return
        if isinstance(snapshot, SnapdSnapshot):
            if not self._started_here:
                return  # otherwise the next start would assume that the workspace is filled
            workspace = str(self.state.workspace)
            try:
                await _snapshot.take(snapshot, machine.api.workspace(workspace))
            except errors.Error as error:
                raise SnapshotPersistError(snapshot_id=snapshot.id, path=Path(workspace), cause=error) from error
        elif self._started_here or not await self._has_archive():  # an empty replacement must not overwrite one
            self._unsaved = not self.state.durable
            await super()._persist_snapshot()
            self._unsaved = False
        else:
            # The sandbox may have been kept after a failed save, and be newer than the archive.
            self._unsaved = not machine.made and not self.state.durable

    def skip_save(self) -> None:
        """Notes that the framework will shut down without the save that was due."""
        self._unsaved = not self.state.durable and not isinstance(self.state.snapshot, NoopSnapshot)

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _before_shutdown(self) -> None:
        """Processes are paused or removed with the sandbox."""

    async def _shutdown_backend(self) -> None:
        keep = self.state.options.pause_on_exit or self._unsaved
        if self._unsaved and self._machine.acquired:
            log.warning("sandbox %s is not removed, since its workspace could not be saved", self.state.sandbox_name)
        try:
            await self._machine.release(keep=keep)
        except errors.Error as error:
            raise WorkspaceStopError(path=self._workspace_root_path(), **details(error)) from error
        if not keep:
            self._forget(*self.state.processes)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        options = self.state.options
        public = options.exposed_port_public
        try:
            ttl = None if public else options.exposed_port_url_ttl_s
            exposed = await self._machine.sandbox.expose(port, public=public, ttl_seconds=ttl)
            if exposed.host.endswith(".localhost"):  # Python may not resolve it, and an endpoint has no headers
                exposed = await self._machine.sandbox.expose(port, public=public, ttl_seconds=ttl, own_port=True)
        except errors.Error as error:
            why = "backend_unavailable"
            raise ExposedPortUnavailableError(
                port=port, exposed_ports=self.state.exposed_ports, reason=why, **details(error, reason=why)
            ) from error
        return ExposedPortEndpoint(host=exposed.host, port=exposed.port, tls=exposed.tls, query=exposed.query)
