"""The client of one daemon."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Literal

from .. import _context, _local, _wire
from ..errors import AlreadyExistsError, DisconnectedError
from ..models import (
    BuildEvent,
    Checkpoint,
    Collected,
    Health,
    Image,
    Mount,
    SandboxEvent,
    Secret,
    StoreUsage,
    Timeouts,
    WorkspaceInfo,
)
from .connection import AsyncConnection
from .events import resumable
from .jobs import AsyncJob
from .sandbox import AsyncSandbox, check_identity, name_or_new
from .workspace import AsyncWorkspace


class AsyncClient:
    """The client of one daemon. It can make concurrent calls. Closing it does not affect the sandboxes.

    `url` defaults to SNAPD_URL, or else http://127.0.0.1:5555. `api_key` defaults to SNAPD_API_KEY. A call that is
    safe to repeat is retried up to `retries` times if the connection is lost or the daemon is unavailable. Local
    files are written on the calling thread.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, timeouts: Timeouts | None = None, retries: int = 3
    ) -> None:
        self._api = AsyncConnection(url, api_key, timeouts or Timeouts(), retries)

    @property
    def url(self) -> str:
        return self._api.url

    def __repr__(self) -> str:
        return f"<AsyncClient {self.url}>"

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._api.aclose()

    async def health(self) -> Health:
        return _wire.decode(Health, await self._api.call("GET", "/health"))

    def events(self, *, follow: bool = False, cursor: str | None = None) -> AsyncGenerator[SandboxEvent, None]:
        """Yields what has happened to the namespace's sandboxes in about the last day, on any daemon.

        `cursor` is that of an earlier event, or "now". With `follow` it goes on, and reconnects by itself.
        """
        return resumable(self._api, SandboxEvent, "/events", {"follow": follow}, cursor, endless=follow)

    async def create(
        self,
        name: str | None = None,
        *,
        from_: str | None = None,
        image: str | None = None,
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
        disk_bytes: int | None = None,
        local_disk: bool = False,
        track_jobs: bool = False,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        cold: bool = False,
        if_absent: bool = False,
        idle_pause_seconds: float | None = None,
        ttl_seconds: float | None = None,
        expire_paused_seconds: float | None = None,
        checkpoint_every_seconds: float | None = None,
        recover: bool = False,
        on_ttl: Literal["remove", "pause", "stop"] | None = None,
        auto_resume: Literal["default", "always", "never"] | None = None,
    ) -> AsyncSandbox:
        """Creates a sandbox, by default with a random name, and returns once it accepts commands.

        None means the daemon's default, so use `egress=[]` and `secrets=[]` to ask for none. With `if_absent`, an
        existing sandbox of that name is returned in whatever state it is in, and its `made` is false.

        `from_` names a checkpoint to start from. Its image, user, hardware and mounts are then the defaults, and the
        workspace is a fork of its own. Unless the start is `cold`, give the checkpoint's `env` and `secrets` again.

        With `recover`, a sandbox whose host dies goes on from its last checkpoint, so what it did outside since then
        may be done again. That needs `checkpoint_every_seconds`, and with a writable bucket mount `share_mounts`.
        """
        settings = {
            "name": name_or_new(name),
            "from": from_,
            "image": image,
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
            "disk_bytes": disk_bytes,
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
        spec = _wire.spec(settings)
        # With if_absent, the reply does not say whether this call created the sandbox, so try without it first.
        try:
            reply = await self._api.call("POST", "/sandboxes", json=spec, kind="state", repeatable=if_absent)
            return AsyncSandbox(self._api, reply, made=True)
        except AlreadyExistsError:
            if not if_absent:
                raise
        spec["if_absent"] = True
        reply = await self._api.call("POST", "/sandboxes", json=spec, kind="state", repeatable=True)
        return AsyncSandbox(self._api, reply)

    async def sandbox(self, name: str) -> AsyncSandbox:
        """Returns the sandbox that currently has this name, in any state."""
        return AsyncSandbox(self._api, await self._api.call("GET", _wire.route("sandboxes", name)))

    async def sandboxes(
        self, labels: Mapping[str, str | None] | None = None, *, forked_from: str | None = None
    ) -> list[AsyncSandbox]:
        """Lists the sandboxes on all hosts that have all the labels. A value of None matches any value.

        With `forked_from`, it lists only the forks of the sandbox that now has this name.
        """
        if forked_from == "":
            return []  # the daemon would take it for no filter
        query = {"label": _wire.selectors(labels), "forked_from": forked_from}
        return [AsyncSandbox(self._api, item) for item in await self._api.call("GET", "/sandboxes", query=query) or ()]

    async def attach(self, saved: str) -> AsyncSandbox:
        """Returns the sandbox saved by a sandbox's or a job's `to_json`, in any state, and never its replacement."""
        name, id = _wire.load_handle(saved, "sandbox", "sandbox_id")
        sandbox = await self.sandbox(name)
        check_identity(sandbox.info, id)
        return sandbox

    async def attach_job(self, saved: str) -> AsyncJob:
        """Returns the job saved by `to_json`."""
        (id,) = _wire.load_handle(saved, "job")
        sandbox = await self.attach(saved)
        return await sandbox.job(id)

    async def checkpoint(self, name: str) -> Checkpoint:
        """Describes a checkpoint or a template. A sandbox's `checkpoint` makes one."""
        return _wire.decode(Checkpoint, await self._api.call("GET", _wire.route("checkpoints", name)))

    async def checkpoints(
        self, labels: Mapping[str, str | None] | None = None, *, sandbox: str | None = None
    ) -> list[Checkpoint]:
        """Lists the checkpoints and templates that have all the labels, and were taken of `sandbox` if it is given."""
        query = {"label": _wire.selectors(labels), "sandbox": sandbox}
        return _wire.decode(list[Checkpoint], await self._api.call("GET", "/checkpoints", query=query))

    async def remove_checkpoint(self, name: str) -> None:
        """Deletes a checkpoint or a template. Sandboxes that came from it are not affected."""
        await self._api.call("DELETE", _wire.route("checkpoints", name), kind="state")

    async def build(
        self,
        name: str,
        directory: str | os.PathLike[str],
        *,
        dockerfile: str | os.PathLike[str] | None = None,
        build_args: Mapping[str, str] | None = None,
        start: str | None = None,
        ready: str | None = None,
        ready_timeout_seconds: float | None = None,
        no_cache: bool = False,
        replace: bool = False,
        progress: Callable[[BuildEvent], object] | None = None,
        user: str | None = None,
        workspace_mode: Literal["fuse", "bridge"] | None = None,
        workspace_path: str | None = None,
        read_only_paths: Sequence[str] | None = None,
        mounts: Sequence[Mount] | None = None,
        share_mounts: bool = False,
        egress: Sequence[str] | None = None,
        secrets: Sequence[str] | None = None,
        memory_mib: int | None = None,
        cpus: int | None = None,
        disk_bytes: int | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        cold: bool = False,
        ttl_seconds: float | None = None,
    ) -> Checkpoint:
        """Makes a checkpoint from the file `dockerfile`, by default the directory's Dockerfile.

        COPY reads from `directory`, without what its .dockerignore names. The shell command `start` is running in the
        checkpoint, which is taken once `ready` succeeds. A warm start then needs `env` and `secrets` again.

        The settings from `user` on are those of `create`. `user` replaces the last USER, `labels` are the
        checkpoint's, `cold` leaves its memory out, and `ttl_seconds` bounds the build.
        """
        directory = Path(directory)
        dockerfile = directory / "Dockerfile" if dockerfile is None else Path(dockerfile)
        ignore = _context.read_ignore(directory, dockerfile)
        settings = {
            "name": name,
            "dockerfile": _context.read_text(dockerfile),
            "ignore": ignore,
            "build_args": _wire.mapping(build_args),
            "start": start,
            "ready": ready,
            "ready_timeout_seconds": ready_timeout_seconds,
            "no_cache": no_cache,
            "replace": replace,
            "user": user,
            "workspace_mode": workspace_mode,
            "workspace_path": workspace_path,
            "read_only_paths": read_only_paths,
            "mounts": mounts,
            "share_mounts": share_mounts,
            "egress": egress,
            "secrets": secrets,
            "memory_mib": memory_mib,
            "cpus": cpus,
            "disk_bytes": disk_bytes,
            "env": env,
            "labels": labels,
            "cold": cold,
            "ttl_seconds": ttl_seconds,
        }
        source = _context.body(_wire.body(_wire.spec(settings)), directory, ignore)
        async with (
            self._api.open("POST", "/builds", source=source, wait=None) as reply,
            aclosing(self._api.events(reply)) as events,
        ):
            async for event in events:
                if "checkpoint" in event:
                    return _wire.decode(Checkpoint, event["checkpoint"])
                if progress is not None:
                    progress(_wire.decode(BuildEvent, event))
        raise DisconnectedError("the build's stream was cut short")

    def workspace(self, name: str) -> AsyncWorkspace:
        """Returns a handle on WORKSPACE or WORKSPACE@SNAPSHOT, without a call. A hydrate or import creates it."""
        return AsyncWorkspace(self._api, name)

    async def workspaces(self) -> list[WorkspaceInfo]:
        return _wire.decode(list[WorkspaceInfo], await self._api.call("GET", "/workspaces"))

    async def usage(self, name: str | None = None) -> StoreUsage:
        """Says what takes up the store. `name` leaves only that workspace, or other owner, in `owners`."""
        return _wire.decode(StoreUsage, await self._api.call("GET", "/usage", query={"name": name}, kind="bulk"))

    async def gc(
        self, *, grace_seconds: float | None = None, dry_run: bool = False, purge_versions: bool = False
    ) -> Collected:
        """Deletes the data that nothing in the namespace uses.

        `purge_versions` also removes its old versions from a versioned bucket, and needs an operator's key.
        """
        body = {"grace_seconds": grace_seconds, "dry_run": dry_run, "purge_versions": purge_versions or None}
        return _wire.decode(Collected, await self._api.call("POST", "/gc", json=body, kind="bulk"))

    async def set_secret(
        self,
        name: str,
        value: str,
        *,
        variable: str | None = None,
        hosts: Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        if_absent: bool = False,
        if_exists: bool = False,
    ) -> Secret:
        """Makes or changes a secret. A setting that is None stays as it was.

        With `hosts`, only those get the value, which never enters a guest. `hosts=[]` gives jobs the value itself.
        With `if_absent` it fails if the secret exists, and with `if_exists` if it does not.
        """
        body = {
            "value": value,
            "variable": variable,
            "hosts": _wire.strings("hosts", hosts),
            "labels": _wire.mapping(labels),
            "if_absent": if_absent,
            "if_exists": if_exists,
        }
        return _wire.decode(Secret, await self._api.call("PUT", _wire.route("secrets", name), json=body))

    async def secret(self, name: str) -> Secret:
        return _wire.decode(Secret, await self._api.call("GET", _wire.route("secrets", name)))

    async def secrets(self) -> list[Secret]:
        """Lists the namespace's own secrets, and those that the operator grants it."""
        return _wire.decode(list[Secret], await self._api.call("GET", "/secrets"))

    async def remove_secret(self, name: str) -> list[str]:
        """Deletes a secret, and returns notices. A sandbox that has it starts no job until it is set or dropped."""
        return _wire.notices(await self._api.call("DELETE", _wire.route("secrets", name)))

    async def images(self) -> list[Image]:
        return _wire.decode(list[Image], await self._api.call("GET", "/images"))

    async def pull_image(self, name: str) -> Image:
        """Fetches an image from its registry, and points the name at the current version."""
        reply = await self._api.call("POST", "/images/pull", query={"image": name}, kind="bulk", repeatable=True)
        return _wire.decode(Image, reply)

    async def load_images(self, archive: _local.AsyncSource, *, name: str | None = None) -> list[Image]:
        """Adds the images in a tar archive of an OCI layout or from `docker save`. `name` renames a single one."""
        reply = await self._api.call("POST", "/images/load", query={"image": name}, source=archive, kind="bulk")
        return _wire.decode(list[Image], reply)

    async def remove_image(self, name: str) -> None:
        await self._api.call("DELETE", "/images", query={"image": name}, kind="state")
