"""snapd as the sandbox backend of OpenEnv's OpenCode environment, whose protocols need no import."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import Client, Job, Sandbox
from .errors import InvalidArgumentError, NotFoundError, _warn

__all__ = ["BgJob", "ExecResult", "SandboxBackend", "SandboxHandle"]

# Prints the shell to use and, if the user cannot write to the home directory yet, the user's UID:GID.
_PROBE = 'command -v bash || echo /bin/sh; mkdir -p "$1" && test -w "$1" || echo "$(id -u):$(id -g)"'


@dataclass
class ExecResult:
    exit_code: int
    stdout: str
    stderr: str


class BgJob:
    """A background process. It has no time-out except its sandbox's lifetime."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    def pid(self) -> int:
        return self.job.info.pid

    def wait(self, timeout: float | None = None) -> int:
        """Returns the exit code, or raises TimeoutError and leaves the job running."""
        return self.job.wait(timeout).exit_code

    def kill(self) -> None:
        with suppress(NotFoundError):  # the job is forgotten, or its sandbox gone
            self.job.kill()


class SandboxHandle:
    """A live sandbox. Commands and relative paths start at its home. `sandbox` has the rest of snapd's calls."""

    def __init__(self, sandbox: Sandbox, home: str, shell: str) -> None:
        self.sandbox, self._home, self._shell = sandbox, home, shell

    @property
    def sandbox_id(self) -> str:
        return self.sandbox.name

    def _path(self, path: str | None) -> str:
        return posixpath.join(self._home, path) if path else self._home

    def exec(
        self, cmd: str, *, envs: Mapping[str, str] | None = None, cwd: str | None = None, timeout: float | None = 60
    ) -> ExecResult:
        """Runs a shell command. After `timeout` seconds, unless that is None or 0, kills it and raises TimeoutError.

        It runs in `bash -c`, or in `/bin/sh -c` without bash, and reads no profile. It keeps 8 MiB of each stream, and
        notes a cut in stderr.
        """
        result = self.sandbox.exec([self._shell, "-c", cmd], env=envs, cwd=self._path(cwd), timeout=timeout or None)
        stdout, stderr = result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")
        return ExecResult(result.exit_code, stdout, stderr + ("\n[snapd: output truncated]\n" * result.truncated))

    def start_bg(self, cmd: str, *, envs: Mapping[str, str] | None = None, cwd: str | None = None) -> BgJob:
        return BgJob(self.sandbox.spawn([self._shell, "-c", cmd], env=envs, cwd=self._path(cwd)))

    def write_text(self, path: str, content: str) -> None:
        self.sandbox.files.write(self._path(path), content)

    def read_text(self, path: str) -> str:
        """Raises FileNotFoundError for a missing file. Bytes that are not UTF-8 become U+FFFD."""
        return self.sandbox.files.read(self._path(path)).decode(errors="replace")

    def exists(self, path: str) -> bool:
        return self.sandbox.files.exists(self._path(path))

    def kill(self) -> None:
        """Removes the sandbox, unless it is gone. A named workspace stays."""
        _warn(self.sandbox.name, self.sandbox.remove())


class SandboxBackend:
    """Makes sandboxes with `options`, which are those of `wsfs.Client.create`, such as `image` and `egress`.

    `home` must equal the `sandbox_home` of OpenCode's configuration.
    """

    def __init__(self, client: Client | None = None, *, home: str = "/home/user", **options: Any) -> None:
        if taken := sorted(options.keys() & {"name", "if_absent", "ttl_seconds"}):
            raise InvalidArgumentError(f"leave out {', '.join(taken)}: each sandbox is new, and lives for timeout_s")
        if not posixpath.isabs(home):
            raise InvalidArgumentError(f"home must be an absolute path, not {home!r}")
        self._client, self._home, self._options = client or Client(), home, options

    def create(
        self, *, timeout_s: int = 900, envs: Mapping[str, str] | None = None, metadata: Mapping[str, str] | None = None
    ) -> SandboxHandle:
        """Returns a sandbox that is removed after `timeout_s` of running time. `metadata` becomes its labels."""
        if timeout_s <= 0:
            raise InvalidArgumentError(f"timeout_s is the sandbox's lifetime, and must be above 0, not {timeout_s}")
        env = {"HOME": self._home, **(self._options.get("env") or {}), **(envs or {})}
        labels = {**(self._options.get("labels") or {}), **(metadata or {})}
        sandbox = self._client.create(**{**self._options, "env": env, "labels": labels, "ttl_seconds": timeout_s})
        try:
            probe = sandbox.exec(["/bin/sh", "-c", _PROBE, "sh", self._home], check=True)
            shell, *owner = probe.stdout.decode().splitlines()
            if owner:
                script = 'mkdir -p "$1" && chown "$2" "$1"'
                sandbox.exec(["/bin/sh", "-c", script, "sh", self._home, *owner], user="0", check=True)
        except BaseException:
            with suppress(Exception):  # if this fails, the sandbox's TTL removes it
                _warn(sandbox.name, sandbox.remove())
            raise
        return SandboxHandle(sandbox, self._home, shell)
