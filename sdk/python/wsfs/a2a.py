"""snapd as the `ctx.sandbox` of a2a-pack. It needs the extra `wsfs[a2a]`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from a2a_pack import sandbox as a2a

from . import _wire
from ._async.client import AsyncClient
from ._async.connection import AsyncConnection
from ._async.sandbox import AsyncSandbox, check_identity
from .errors import NotFoundError, _warn
from .models import Chunk, Timeouts

__all__ = ["SandboxClient", "SandboxHandle"]

# How long the daemon lets a one-shot command wait for its workspace.
_QUEUE_SECONDS = 1200


class SandboxClient(a2a.SandboxClient):
    """Runs sandboxes on the daemon at `url`, which defaults as in `wsfs.AsyncClient`. It raises `wsfs.errors`.

    `default_workspace` applies to a spec without a workspace, and `timeout_seconds` to a command without a time-out.
    The client keeps no connection open, because a2a-pack calls it from several event loops and never closes it.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        default_workspace: str | None = None,
        timeout_seconds: float = 1200,
    ) -> None:
        self._url, self._api_key = AsyncClient(url, api_key).url, api_key
        self.default_workspace, self.timeout_seconds = default_workspace, timeout_seconds

    async def create(self, spec: a2a.SandboxSpec) -> SandboxHandle:
        made = await self._call("POST", "/sandboxes", json={"name": spec.name, **self._settings(spec)})
        return SandboxHandle(self, spec.name, made.get("id"))

    async def get(self, name: str) -> SandboxHandle:
        async with self._native(name) as sandbox:
            return SandboxHandle(self, name, sandbox.id)

    async def list(self) -> list[str]:
        return list(await self._call("GET", "/sandboxes"))

    async def remove(self, name: str) -> None:
        """Commits the workspace and deletes the sandbox, unless it is gone."""
        _warn(name, _wire.notices(await self._call("DELETE", _wire.route("sandboxes", name))))

    async def run_python(self, code: str, *, image: str = "python:3.11-slim", **kwargs: Any) -> a2a.ExecResult:
        """Like `run_shell`, but runs `code` with `python -c`."""
        return await self._one_shot("/run_python", {"code": code}, image=image, **kwargs)

    async def run_shell(self, script: str, *, image: str = "python:3.11-slim", **kwargs: Any) -> a2a.ExecResult:
        """Runs a script in a sandbox of its own, and returns once its writes are durable.

        It takes `timeout_seconds` and the fields of a spec. The daemon runs one such command at a time on each
        workspace, and removes the sandbox even if the call is cancelled.
        """
        return await self._one_shot("/run_shell", {"script": script}, image=image, **kwargs)

    async def _one_shot(
        self, path: str, body: dict[str, Any], timeout_seconds: float | None = None, **fields: Any
    ) -> a2a.ExecResult:
        settings = self._settings(a2a.SandboxSpec(name="", **fields))
        return await self._run(path, body | settings, timeout_seconds, _QUEUE_SECONDS)

    def _settings(self, spec: a2a.SandboxSpec) -> dict[str, Any]:
        # The lists are sent even if empty, which overrides the operator's defaults.
        return {
            "bucket": spec.workspace or self.default_workspace,
            "image": spec.image,
            "memory_mib": spec.memory_mib,
            "cpus": spec.cpus,
            "labels": _wire.mapping(spec.labels),
            "secrets": _wire.strings("secrets", spec.secrets) or [],
            "egress": _wire.strings("egress", spec.egress) or [],
        }

    async def _run(self, path: str, body: dict[str, Any], timeout: float | None, queued: float = 0) -> a2a.ExecResult:
        timeout = timeout or self.timeout_seconds
        reply = await self._call("POST", path, json=body | {"timeout_seconds": timeout}, wait=timeout + queued)
        return a2a.ExecResult(reply["stdout"], reply["stderr"], reply["exit_code"], reply["truncated"])

    async def _call(self, method: str, path: str, **options: Any) -> Any:
        async with aclosing(AsyncConnection(self._url + "/a2a", self._api_key, Timeouts(), retries=3)) as api:
            return await api.call(method, path, kind="state", **options)

    @asynccontextmanager
    async def _native(self, name: str, id: str | None = None) -> AsyncIterator[AsyncSandbox]:
        async with AsyncClient(self._url, self._api_key) as client:
            sandbox = await client.sandbox(name)
            check_identity(sandbox.info, id or sandbox.id)
            yield sandbox


class SandboxHandle(a2a.SandboxHandle):
    """A sandbox, by its name. As in a shell, a time-out is the exit code 124, and a missing program 127.

    `stop` and `kill` do not affect another sandbox that has since taken the name.
    """

    def __init__(self, client: SandboxClient, name: str, id: str | None = None) -> None:
        self._client, self.name, self._id = client, name, id

    async def exec(
        self, cmd: str, args: Sequence[str] | None = None, *, timeout: float | None = None
    ) -> a2a.ExecResult:
        return await self._exec({"cmd": cmd, "args": _wire.strings("args", args)}, timeout)

    async def shell(self, script: str, *, timeout: float | None = None) -> a2a.ExecResult:
        return await self._exec({"script": script}, timeout)

    async def _exec(self, body: dict[str, Any], timeout: float | None) -> a2a.ExecResult:
        return await self._client._run(_wire.route("sandboxes", self.name, "exec"), body, timeout)

    async def stop(self) -> None:
        """Ends the processes, and returns once all that they wrote is durable."""
        with suppress(NotFoundError):
            async with self._client._native(self.name, self._id) as sandbox:
                _warn(self.name, (await sandbox.stop()).notices)

    async def kill(self) -> None:
        """Stops the sandbox without waiting for the guest."""
        with suppress(NotFoundError):
            async with self._client._native(self.name, self._id) as sandbox:
                _warn(self.name, (await sandbox.kill()).notices)

    async def logs(self, *, tail: int | None = None) -> str:
        """Returns the output that is kept of its commands. It does not wake a paused sandbox."""
        async with self._client._native(self.name, self._id) as sandbox:
            return b"".join([_logged(chunk) async for chunk in sandbox.logs(tail=tail)]).decode(errors="replace")


def _logged(chunk: Chunk) -> bytes:
    """Returns a chunk's data, after a line for any output that is missing before it."""
    notes = f"\n[snapd: the output of {chunk.dropped_jobs} jobs was dropped]\n" if chunk.dropped_jobs else ""
    notes += f"\n[snapd: {chunk.dropped} bytes of {chunk.stream} were dropped]\n" if chunk.dropped else ""
    return notes.encode() + chunk.data
