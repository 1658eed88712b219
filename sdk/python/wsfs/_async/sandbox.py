"""A sandbox: its states, commands and ports."""

from __future__ import annotations

import base64
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import Any, Literal

from .. import _wire
from ..errors import ExitError, InvalidArgumentError, NotFoundError, ReplacedError, _warn
from ..models import (
    Checkpoint,
    Chunk,
    FileChange,
    JobInfo,
    Mount,
    Port,
    Result,
    SandboxEvent,
    SandboxHealth,
    SandboxInfo,
    Stats,
)
from .connection import AsyncConnection
from .events import resumable
from .files import AsyncFiles
from .history import AsyncHistory
from .jobs import AsyncJob, AsyncJobStream, check_timeout, first_event
from .tunnel import AsyncTunnel, open_tunnel


class AsyncSandbox(AsyncHistory):
    """A microVM. `info` is its last known state.

    `made` is whether the call that returned this handle created the sandbox. Only then does leaving its `with` block
    remove the sandbox.

    Changes of state are idempotent, except `rollback`. They raise ReplacedError if another sandbox has taken the
    name. Only `remove` has the daemon check that in the same step; the others check it with a request just before.
    """

    def __init__(self, api: AsyncConnection, reply: Any, *, made: bool = False) -> None:
        self.info = _wire.decode(SandboxInfo, reply)
        self.name, self.id, self.made = self.info.name, self.info.id, made
        super().__init__(api, _wire.route("sandboxes", self.name))
        self.files = AsyncFiles(api, self._path + "/files")

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.name}>"

    async def __aenter__(self) -> AsyncSandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.made:
            _warn(self.name, await self.remove())

    def to_json(self) -> str:
        """Returns a handle that `attach` accepts in any process. It has neither the daemon's URL nor its key."""
        return _wire.save_handle(sandbox=self.name, sandbox_id=self.id)

    async def refresh(self) -> SandboxInfo:
        info = _wire.decode(SandboxInfo, await self._api.call("GET", self._path))
        check_identity(info, self.id)
        self.info = info
        return info

    async def _change(
        self, action: str, body: Mapping[str, Any] | None = None, *, repeatable: bool = True
    ) -> SandboxInfo:
        await self.refresh()
        reply = await self._api.call("POST", f"{self._path}/{action}", json=body, kind="state", repeatable=repeatable)
        self.info = _wire.decode(SandboxInfo, reply)
        return self.info

    async def pause(self) -> SandboxInfo:
        """Moves the sandbox, with its memory and disks, into the store."""
        return await self._change("pause")

    async def resume(self, *, cold: bool = False) -> SandboxInfo:
        """Continues a paused sandbox on this daemon. `cold` discards its memory, and boots it on its disks."""
        return await self._change("resume-cold" if cold else "resume", repeatable=not cold)

    async def check_resume(self) -> None:
        """Raises what `resume` would, and changes nothing."""
        await self._api.call("POST", self._path + "/check-resume", kind="state", repeatable=True)

    async def stop(self) -> SandboxInfo:
        """Ends the processes, and keeps the root disk and the workspace."""
        # A retry would succeed, and so hide that the first attempt may have lost writes.
        return await self._change("stop", repeatable=False)

    async def kill(self) -> SandboxInfo:
        """Stops the sandbox without waiting for the guest."""
        return await self._change("kill")

    async def start(self) -> SandboxInfo:
        """Boots a stopped or lost sandbox."""
        return await self._change("start")

    async def update(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        remove_labels: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        remove_env: Sequence[str] | None = None,
        secrets: Sequence[str] | None = None,
        add_secrets: Sequence[str] | None = None,
        remove_secrets: Sequence[str] | None = None,
        egress: Sequence[str] | None = None,
        add_egress: Sequence[str] | None = None,
        remove_egress: Sequence[str] | None = None,
        ttl_seconds: float | None = None,
        extend_only: bool = False,
        on_ttl: Literal["remove", "pause", "stop"] | None = None,
        idle_pause_seconds: float | None = None,
        expire_paused_seconds: float | None = None,
        auto_resume: Literal["default", "always", "never"] | None = None,
        memory_mib: int | None = None,
        cpus: int | None = None,
        disk_bytes: int | None = None,
    ) -> SandboxInfo:
        """Changes all these settings or none, and does not wake the sandbox. None changes nothing, and 0 means never.

        `labels` and `env` add to the sandbox's, while `secrets` and `egress` replace its lists. `ttl_seconds` counts
        from now, and with `extend_only` never shortens its life. Memory, CPUs and disk change at the next boot.
        """
        settings = {
            "id": self.id,
            "labels": labels,
            "remove_labels": remove_labels,
            "env": env,
            "remove_env": remove_env,
            "secrets": secrets,
            "add_secrets": add_secrets,
            "remove_secrets": remove_secrets,
            "egress": egress,
            "add_egress": add_egress,
            "remove_egress": remove_egress,
            "ttl_seconds": ttl_seconds,
            "extend_only": extend_only,
            "on_ttl": on_ttl,
            "idle_pause_seconds": idle_pause_seconds,
            "expire_paused_seconds": expire_paused_seconds,
            "auto_resume": auto_resume,
            "memory_mib": memory_mib,
            "cpus": cpus,
            "disk_bytes": disk_bytes,
        }
        return await self._change("update", _wire.spec(settings))

    async def remove(self, *, force: bool = False) -> list[str]:
        """Deletes the sandbox if it exists, and keeps a named workspace. `force` discards what cannot be stored.

        Returns the notices, which say what was lost or kept in another place.
        """
        reply = None
        with suppress(NotFoundError):
            await self.refresh()
            reply = await self._api.call("DELETE", self._path, query={"force": force, "id": self.id}, kind="state")
        return _wire.notices(reply)

    async def fork(
        self,
        name: str | None = None,
        *,
        user: str | None = None,
        workspace: str | None = None,
        read_only: bool = False,
        workspace_mode: Literal["fuse", "bridge"] | None = None,
        workspace_path: str | None = None,
        read_only_paths: Sequence[str] | None = None,
        mounts: Sequence[Mount] | None = None,
        share_mounts: bool = False,
        egress: Sequence[str] | None = None,
        secrets: Sequence[str] | None = None,
        memory_mib: int | None = None,
        cpus: int | None = None,
        local_disk: bool = False,
        track_jobs: bool = False,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        cold: bool = False,
        idle_pause_seconds: float | None = None,
        ttl_seconds: float | None = None,
        expire_paused_seconds: float | None = None,
        checkpoint_every_seconds: float | None = None,
        recover: bool = False,
        on_ttl: Literal["remove", "pause", "stop"] | None = None,
        auto_resume: Literal["default", "always", "never"] | None = None,
    ) -> AsyncSandbox:
        """Copies a running or paused sandbox, with its memory. The copy's workspace is private unless it is named.

        The keywords are those of the client's `create`. None, False and 0 keep this sandbox's setting, and `env`,
        `labels` and `read_only_paths` add to its own. With `cold` the copy has no memory, so it boots, or is stopped
        if this one is paused.
        """
        settings = {
            "name": name_or_new(name),
            "user": user,
            "workspace": workspace,
            "read_only": read_only,
            "workspace_mode": workspace_mode,
            "workspace_path": workspace_path,
            "read_only_paths": read_only_paths,
            "mounts": mounts,
            "share_mounts": share_mounts,
            "egress": egress,
            "secrets": secrets,
            "memory_mib": memory_mib,
            "cpus": cpus,
            "local_disk": local_disk,
            "track_jobs": track_jobs,
            "env": env,
            "labels": labels,
            "cold": cold,
            "idle_pause_seconds": idle_pause_seconds,
            "ttl_seconds": ttl_seconds,
            "expire_paused_seconds": expire_paused_seconds,
            "checkpoint_every_seconds": checkpoint_every_seconds,
            "recover": recover,
            "on_ttl": on_ttl,
            "auto_resume": auto_resume,
        }
        await self.refresh()
        reply = await self._api.call("POST", self._path + "/fork", json=_wire.spec(settings), kind="state")
        return AsyncSandbox(self._api, reply, made=True)

    async def checkpoint(self, name: str, *, cold: bool = False, labels: Mapping[str, str] | None = None) -> Checkpoint:
        """Keeps the workspace, the root disk and, unless `cold`, the memory. A running sandbox runs on."""
        await self.refresh()
        body = {"name": name, "cold": cold, "labels": _wire.mapping(labels)}
        reply = await self._api.call("POST", self._path + "/checkpoints", json=body, kind="state")
        return _wire.decode(Checkpoint, reply)

    async def rollback(self, checkpoint: str, *, cold: bool = False) -> SandboxInfo:
        """Goes back to one of its checkpoints. What that replaces becomes a checkpoint, which a notice names."""
        return await self._change("rollback", {"checkpoint": checkpoint, "cold": cold}, repeatable=False)

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = 300,
        input: bytes | None = None,
        max_output_bytes: int | None = None,
        check: bool = False,
    ) -> Result:
        """Runs a script for /bin/sh, or a list of arguments, and collects up to 8 MiB of each stream.

        An exit status other than 0 is a result, or with `check` an ExitError. After `timeout` seconds the job is
        killed, and JobTimeoutError has its output so far. `input` is at most 512 KiB.
        """
        body = {**_command(command, env, cwd, user, timeout, input), "max_output_bytes": max_output_bytes}
        result = _wire.decode(Result, await self._api.call("POST", self._path + "/exec", json=body, wait=timeout))
        check_timeout(result)
        if check and result.exit_code:
            said = result.stderr[-1000:].decode(errors="replace")
            error = ExitError(f"job {result.id} exited with {result.exit_code}; its stderr ends with {said!r}")
            error.result = result
            raise error
        return result

    @asynccontextmanager
    async def stream(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = 300,
        input: bytes | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> AsyncIterator[AsyncJobStream]:
        """Runs a command and yields all its output: the job waits for a slow reader. It outlives the `with` block."""
        body = _command(command, env, cwd, user, timeout, input, stdin, terminal)
        async with self._api.open("POST", self._path + "/exec/stream", json=body, wait=timeout) as reply:
            async with aclosing(self._api.events(reply)) as events:
                yield AsyncJobStream(AsyncJob(self, await first_event(events)), events)

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        input: bytes | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        service: bool = False,
    ) -> AsyncJob:
        """Starts a command in the background. The guest keeps the last MiB of each stream.

        `stdin` keeps its input open for `write`. `terminal` runs it on a terminal of (rows, columns), where all output
        is stdout. With `service`, the sandbox may pause when idle even while the job runs.
        """
        body = {**_command(command, env, cwd, user, timeout, input, stdin, terminal), "service": service}
        return AsyncJob(self, _wire.decode(JobInfo, await self._api.call("POST", self._path + "/jobs", json=body)))

    async def job(self, id: str) -> AsyncJob:
        return AsyncJob(self, _wire.decode(JobInfo, await self._api.call("GET", self._path + _wire.route("jobs", id))))

    async def jobs(self) -> list[AsyncJob]:
        """Lists the jobs that are remembered, the oldest first. It wakes no sandbox."""
        reply = await self._api.call("GET", self._path + "/jobs")
        return [AsyncJob(self, info) for info in _wire.decode(list[JobInfo], reply)]

    async def logs(
        self, *, job: str | None = None, tail: int | None = None, follow: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Yields the output that is kept, job by job, or its last `tail` lines."""
        query = {"job": job, "tail": tail, "follow": follow}
        async with self._api.open("GET", self._path + "/logs", query=query, wait=None if follow else 0) as reply:
            async with aclosing(self._api.events(reply)) as events:
                async for event in events:
                    yield _wire.decode(Chunk, event)

    def events(self, *, follow: bool = False, cursor: str | None = None) -> AsyncGenerator[SandboxEvent, None]:
        """Is the client's `events`, for the sandboxes that have had this name."""
        query = {"sandbox": self.name, "follow": follow}
        return resumable(self._api, SandboxEvent, "/events", query, cursor, endless=follow)

    def watch(self, path: str | None = None, *, cursor: str | None = None) -> AsyncGenerator[FileChange, None]:
        """Yields the changes of the workspace, or of a file or directory in it, and reconnects by itself.

        It begins at the first iteration, which yields a position, or else after the change that had `cursor`. It
        neither wakes the sandbox nor keeps it awake, and raises NotFoundError once that is removed.
        """
        return resumable(self._api, FileChange, self._path + "/watch", {"path": path}, cursor, endless=True)

    async def console(self) -> str:
        """Returns the most recent messages of the VM's kernel, agent and monitor."""
        return str((await self._api.call("GET", self._path + "/console"))["text"])

    async def stats(self) -> Stats:
        return _wire.decode(Stats, await self._api.call("GET", self._path + "/stats"))

    async def health(self, timeout: float = 10) -> SandboxHealth:
        reply = await self._api.call("GET", self._path + "/health", query={"timeout_seconds": timeout}, wait=timeout)
        return _wire.decode(SandboxHealth, reply)

    async def expose(
        self,
        port: int,
        *,
        public: bool = False,
        ttl_seconds: float | None = None,
        token_header: str | None = None,
        own_port: bool = False,
    ) -> Port:
        """Serves a guest's port beneath the daemon's domain, or else on its host. Calling it again adds a token."""
        path = self._path + _wire.route("ports", port)
        body = {
            "public": public,
            "ttl_seconds": ttl_seconds,
            "token_header": token_header,
            "own_port": own_port or None,
        }
        return _wire.decode(Port, await self._api.call("PUT", path, json=body, repeatable=True))

    async def expose_all(
        self, *, public: bool = False, ttl_seconds: float | None = None, token_header: str | None = None
    ) -> Port:
        """Serves every port beneath the daemon's domain, by default with a token that lasts. See `Port.at`."""
        body = {"public": public, "ttl_seconds": ttl_seconds, "token_header": token_header}
        return _wire.decode(Port, await self._api.call("PUT", self._path + "/ports", json=body, repeatable=True))

    async def unexpose(self, port: int) -> None:
        await self._api.call("DELETE", self._path + _wire.route("ports", port), repeatable=True)

    async def unexpose_all(self) -> None:
        await self._api.call("DELETE", self._path + "/ports", repeatable=True)

    async def ports(self) -> list[Port]:
        """Lists the exposed ports, without tokens."""
        return _wire.decode(list[Port], await self._api.call("GET", self._path + "/ports"))

    def connect(self, port: int) -> AbstractAsyncContextManager[AsyncTunnel]:
        """Opens a TCP connection to a guest's port, which need not be exposed. It wakes a paused sandbox."""
        return open_tunnel(self._api, self._path + _wire.route("ports", port, "connect"))

    def connect_ssh(self) -> AbstractAsyncContextManager[AsyncTunnel]:
        """Opens a connection for an SSH client. Any host key is right, and the user `_default` is the sandbox's."""
        return open_tunnel(self._api, self._path + "/ssh")


def name_or_new(name: str | None) -> str:
    return "box-" + secrets.token_hex(6) if name is None else name


def check_identity(info: SandboxInfo, id: str) -> None:
    if info.id != id:
        raise ReplacedError(f"this sandbox was removed, and {info.name} is now another; client.sandbox(name) gives it")


def _command(
    command: str | Sequence[str],
    env: Mapping[str, str] | None,
    cwd: str | None,
    user: str | None,
    timeout: float | None,
    input: bytes | None,
    stdin: bool = False,
    terminal: tuple[int, int] | None = None,
) -> dict[str, Any]:
    if timeout is not None and not timeout > 0:
        raise InvalidArgumentError(f"timeout must be above 0 seconds, or None for no limit, not {timeout}")
    return {
        **({"script": command} if isinstance(command, str) else {"argv": list(command)}),
        "env": _wire.mapping(env),
        "dir": cwd,
        "user": user,
        "timeout_seconds": -1 if timeout is None else timeout,
        "input": None if input is None else base64.b64encode(input).decode(),
        "stdin": stdin,
        "terminal": terminal and {"rows": terminal[0], "cols": terminal[1]},
    }
