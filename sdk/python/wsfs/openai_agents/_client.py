"""The framework's client: it creates, resumes and ends sessions."""

from __future__ import annotations

import asyncio
import functools
import uuid
from contextlib import suppress
from pathlib import Path

from agents.sandbox import Manifest
from agents.sandbox.materialization import MaterializationResult
from agents.sandbox.session import BaseSandboxClient, Dependencies, Instrumentation, SandboxSession, SandboxSessionState
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from .. import AsyncClient, Timeouts, errors
from ..errors import _warn
from ._accounts import account_script
from ._errors import start_error
from ._machine import Machine, remove_own_workspace
from ._mounts import host_mounts
from ._options import STATE_VERSION, SnapdSandboxClientOptions, SnapdSandboxSessionState
from ._session import Session
from ._snapshot import SnapdSnapshot


class SnapdSandboxClient(BaseSandboxClient[SnapdSandboxClientOptions | None]):
    """Runs sessions on one daemon. `url`, `api_key` and `timeouts` are those of `wsfs.AsyncClient`."""

    backend_id = "snapd"
    supports_default_options = True

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeouts: Timeouts | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._connect = functools.partial(AsyncClient, url, api_key, timeouts=timeouts)
        self._instrumentation, self._dependencies = instrumentation, dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SnapdSandboxClientOptions | None = None,
    ) -> SandboxSession:
        options, id = options or SnapdSandboxClientOptions(), uuid.uuid4()
        snapshot = resolve_snapshot(snapshot, str(id))
        state = SnapdSandboxSessionState(
            session_id=id,
            snapshot=snapshot,
            manifest=Manifest() if manifest is None else manifest,
            exposed_ports=options.exposed_ports,
            options=options,
            sandbox_name="agents-" + id.hex,
            workspace=_workspace(options.workspace, snapshot),
        )
        # The daemon finishes a create even if it is cancelled, so wait for the sandbox and then remove it.
        making = asyncio.ensure_future(self.resume(state))
        try:
            return await asyncio.shield(making)
        except asyncio.CancelledError:
            with suppress(Exception):
                await (await making)._inner._after_start_failed()
            raise

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Resumes or starts the state's sandbox, or replaces it if it is gone."""
        state = _ours(state)
        host_mounts(state.manifest, state.options.mount_profiles)  # first, because its errors suggest the fix for snapd
        state.assert_path_grants_rebound()
        account_script(state.manifest)
        machine = Machine(self._connect)
        try:
            await machine.acquire(state)
        except errors.Error as error:
            raise start_error(error, Path(state.manifest.root)) from error
        return _Instrumented(
            Session(state, machine), instrumentation=self._instrumentation, dependencies=self._resolve_dependencies()
        )

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Does what `shutdown` does, so it keeps a sandbox that has `pause_on_exit`. See `destroy`."""
        _ours(session.state)
        await session._inner.shutdown()
        return session

    async def destroy(self, state: SandboxSessionState) -> None:
        """Removes a state's sandbox, and any workspace created for its SnapdSnapshot, but not one named in options."""
        state = _ours(state)
        async with self._connect() as api:
            with suppress(errors.NotFoundError):
                _warn(state.sandbox_name, await (await api.sandbox(state.sandbox_name)).remove())
            await remove_own_workspace(api, state)

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        version = payload.get("version")
        if isinstance(version, int) and version > STATE_VERSION:
            raise errors.IncompatibleError("the session's state was saved by a newer version of wsfs; upgrade this one")
        return self._deserialize_session_state_payload(payload, SnapdSandboxSessionState)


class _Instrumented(SandboxSession):
    """Overrides the framework's wrapper, which would apply a manifest with useradd and a mount helper in the guest."""

    async def _apply_manifest(
        self, *, only_ephemeral: bool = False, provision_accounts: bool = True
    ) -> MaterializationResult:
        return await self._inner._apply_manifest(only_ephemeral=only_ephemeral, provision_accounts=provision_accounts)

    async def run_pre_stop_hooks(self) -> None:
        try:
            await super().run_pre_stop_hooks()
        except BaseException:
            if isinstance(self._inner, Session):
                self._inner.skip_save()
            raise

    async def provision_manifest_accounts(self) -> None:
        await self._inner.provision_manifest_accounts()


def _ours(state: SandboxSessionState) -> SnapdSandboxSessionState:
    if not isinstance(state, SnapdSandboxSessionState):
        raise TypeError(f"SnapdSandboxClient cannot take a session of the backend {state.type!r}")
    return state


def _workspace(chosen: str | None, snapshot: SnapshotBase) -> str | None:
    """Returns the named workspace for a sandbox, if it needs one. A private workspace cannot keep snapshots."""
    native = isinstance(snapshot, SnapdSnapshot)
    if chosen and chosen.startswith("s3://"):
        if native:
            raise ValueError("a bucket has no snapshots; leave out the SnapdSnapshot, or name a workspace")
        return None
    if chosen and "@" not in chosen:
        return chosen
    return "agents-" + snapshot.id if native else None
