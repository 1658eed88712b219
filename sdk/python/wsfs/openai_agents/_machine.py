"""Finds, resumes or replaces the sandbox of a session, and releases it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from .. import AsyncClient, AsyncSandbox, errors
from ..errors import _warn
from ._mounts import host_mounts
from ._options import SnapdSandboxSessionState


class Machine:
    """Keeps a connection open from `acquire` to `release`, so that a session's client has nothing to close.

    `made` and `booted` record what `acquire` had to do, until the session has finished its set-up and calls `settle`.
    """

    def __init__(self, connect: Callable[[], AsyncClient]) -> None:
        self._connect = connect
        self._acquired: tuple[AsyncClient, AsyncSandbox] | None = None
        self.made = False
        """The root disk is new."""
        self.booted = False
        """No process of an earlier run is left."""
        self.made_workspace = False

    @property
    def acquired(self) -> bool:
        return self._acquired is not None

    def _both(self) -> tuple[AsyncClient, AsyncSandbox]:
        if self._acquired is None:
            raise errors.WrongStateError("the session was shut down; call start(), or resume its state")
        return self._acquired

    @property
    def api(self) -> AsyncClient:
        return self._both()[0]

    @property
    def sandbox(self) -> AsyncSandbox:
        return self._both()[1]

    async def acquire(self, state: SnapdSandboxSessionState) -> None:
        """Returns once the sandbox is running. It is idempotent."""
        api = self.api if self.acquired else self._connect()
        try:
            self._acquired = api, await self._wake(api, state) or await self._create(api, state)
        finally:
            if not self.acquired:
                await api.aclose()

    async def _wake(self, api: AsyncClient, state: SnapdSandboxSessionState) -> AsyncSandbox | None:
        try:
            sandbox = await api.sandbox(state.sandbox_name)
        except errors.NotFoundError:
            return None
        match sandbox.info.state:
            case "removing":
                _warn(sandbox.name, await sandbox.remove())
                return None
            case "paused" | "resuming":
                _warn(sandbox.name, (await sandbox.resume()).notices)
            case "stopped" | "lost" | "starting":
                _warn(sandbox.name, (await sandbox.start()).notices)
                self.booted = True
        return sandbox

    async def _create(self, api: AsyncClient, state: SnapdSandboxSessionState) -> AsyncSandbox:
        options = state.options
        mounts = host_mounts(state.manifest, options.mount_profiles)
        new = not state.on_bucket
        if state.workspace is not None:
            with suppress(errors.NotFoundError):
                await api.workspace(state.workspace).snapshots()
                new = False
            if new and options.workspace not in (None, state.workspace):
                await api.workspace(str(options.workspace)).fork(state.workspace)
        try:
            sandbox = await api.create(
                state.sandbox_name,
                if_absent=True,
                image=options.image,
                user=options.user,
                workspace=state.workspace or options.workspace,
                workspace_path=state.manifest.root,
                mounts=mounts,
                egress=options.egress,
                secrets=options.secrets,
                memory_mib=options.memory_mib,
                cpus=options.cpus,
                disk_bytes=options.disk_bytes,
                labels=options.labels,
                idle_pause_seconds=options.idle_pause_s,
                ttl_seconds=options.ttl_s,
                expire_paused_seconds=options.expire_paused_s,
            )
        except errors.Error:
            if new:
                with suppress(errors.Error):
                    await remove_own_workspace(api, state)
            raise
        if not sandbox.made:  # another process created it from the same state, so a failed start must not remove it
            return await self._wake(api, state) or sandbox
        self.made, self.booted, self.made_workspace = True, True, new
        return sandbox

    def settle(self) -> None:
        self.made = self.booted = self.made_workspace = False

    async def running(self) -> bool:
        """Whether the sandbox is running. One that its next call would resume counts as running."""
        if not self.acquired:
            return False
        try:
            info = await self.sandbox.refresh()
        except errors.NotFoundError:
            return False
        return info.state == "running" or info.state == "paused" and info.idle_pause_seconds > 0

    async def release(self, *, keep: bool) -> None:
        """Pauses the sandbox if `keep` is set, and otherwise removes it. It is idempotent, and can be retried."""
        if not self.acquired:
            return
        if not keep:
            _warn(self.sandbox.name, await self.sandbox.remove())
        elif await self.running():
            _warn(self.sandbox.name, (await self.sandbox.pause()).notices)
        api, self._acquired = self.api, None
        await api.aclose()


async def remove_own_workspace(api: AsyncClient, state: SnapdSandboxSessionState) -> None:
    """Removes a workspace that was created for a SnapdSnapshot, but never one named in the options."""
    if state.workspace not in (None, state.options.workspace):
        with suppress(errors.NotFoundError):
            await api.workspace(str(state.workspace)).remove()
