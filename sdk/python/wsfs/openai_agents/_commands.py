"""A session's commands: those that run to their end, and processes that the model returns to."""

from __future__ import annotations

import asyncio
import codecs
import time
from contextlib import suppress
from pathlib import Path

from agents.sandbox.errors import ExecTimeoutError, ExecTransportError, PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.types import ExecResult, User

from .. import AsyncJob, errors
from ._base import SessionPart, user_name
from ._errors import exec_error, exit_code
from ._machine import Machine
from ._options import Process, SnapdSandboxSessionState

MAX_EXEC_OUTPUT = 64 << 20
MAX_UPDATE = 4 << 20
TERMINAL = (24, 80)


class Commands(SessionPart):
    """Output stays in the guest until it is read, so another Python process can continue from the saved offsets."""

    def __init__(self, state: SnapdSandboxSessionState, machine: Machine) -> None:
        super().__init__(state, machine)
        self._jobs: dict[int, AsyncJob] = {}
        self._read_locks: dict[int, asyncio.Lock] = {}

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)  # given a user, it would add sudo
        return await self._exec_internal(*argv, timeout=timeout, user=user_name(user))

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: str | None = None
    ) -> ExecResult:
        argv, manifest = [str(word) for word in command], self.state.manifest
        timeout = self.state.options.exec_timeout_s if timeout is None else max(timeout, 0.001)
        env = await manifest.environment.resolve()
        output = {"stdout": bytearray(), "stderr": bytearray()}
        try:
            sandbox = self._machine.sandbox
            async with sandbox.stream(argv, env=env, cwd=manifest.root, user=user, timeout=timeout) as stream:
                try:
                    async for chunk in stream:
                        output[chunk.stream] += chunk.data
                        if len(output[chunk.stream]) > MAX_EXEC_OUTPUT:
                            message = f"the command wrote over {MAX_EXEC_OUTPUT >> 20} MiB; send its output to a file"
                            raise ExecTransportError(command=argv, message=message, retryable=False)
                except (asyncio.CancelledError, ExecTransportError):
                    with suppress(errors.Error):
                        await stream.job.kill()
                    raise
        except errors.CannotRunError as error:
            return ExecResult(stdout=b"", stderr=f"{error}\n".encode(), exit_code=exit_code(error))
        except (errors.JobTimeoutError, errors.CallTimeoutError) as error:
            raise ExecTimeoutError(command=argv, timeout_s=timeout, cause=error) from error
        except errors.Error as error:
            raise exec_error(error, argv) from error
        stdout, stderr = bytes(output["stdout"]), bytes(output["stderr"])
        return ExecResult(stdout=stdout, stderr=stderr, exit_code=stream.job.info.exit_code)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        """`timeout` bounds the start, not the process."""
        argv, manifest = self._prepare_exec_command(*command, shell=shell, user=None), self.state.manifest
        env = await manifest.environment.resolve()
        try:
            await self._make_room()
            starting = self._machine.sandbox.spawn(
                argv, env=env, cwd=manifest.root, user=user_name(user), stdin=tty, terminal=TERMINAL if tty else None
            )
            job = await asyncio.wait_for(starting, timeout)
            id = pty_types.allocate_pty_process_id(set(self.state.processes))
            self.state.processes[id], self._jobs[id] = Process(job=job.id, tty=tty, last_used=time.time()), job
            wait = pty_types.clamp_pty_yield_time_ms(_milliseconds(yield_time_s, 10))
            return await self._collect(id, wait, max_output_tokens)
        except errors.CannotRunError as error:
            return PtyExecUpdate(None, f"{error}\n".encode(), exit_code(error), None)
        except (asyncio.TimeoutError, errors.CallTimeoutError) as error:
            raise ExecTimeoutError(command=argv, timeout_s=timeout, cause=error) from error
        except errors.Error as error:
            raise exec_error(error, argv) from error

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> PtyExecUpdate:
        process = self._process(session_id)
        if chars and not process.tty:
            raise RuntimeError("stdin is not available for this process")  # the framework compares this text
        process.last_used = time.time()
        asked = _milliseconds(yield_time_s, 0.25)
        wait = pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=asked, input_empty=not chars)
        try:
            if chars:
                with suppress(errors.StdinClosedError):  # the process has ended, which the update reports
                    await (await self._job(session_id)).write(chars.encode())
            return await self._collect(session_id, wait, max_output_tokens)
        except errors.NotFoundError as error:
            self._forget(session_id)
            raise PtySessionNotFoundError(session_id=session_id, cause=error) from error
        except errors.Error as error:
            raise exec_error(error, ["write_stdin"]) from error

    async def pty_terminate_all(self) -> None:
        await asyncio.gather(*map(self._terminate, list(self.state.processes)))

    def _process(self, id: int) -> Process:
        return self._resolve_pty_session_entry(pty_processes=self.state.processes, session_id=id)

    async def _job(self, id: int) -> AsyncJob:
        job = self._jobs.get(id)
        if job is None or job.sandbox is not self._machine.sandbox:
            job = self._jobs[id] = await self._machine.sandbox.job(self._process(id).job)
        return job

    def _forget(self, *ids: int) -> None:
        for id in ids:
            for table in self.state.processes, self._jobs, self._read_locks:
                table.pop(id, None)

    async def _terminate(self, id: int) -> None:
        with suppress(errors.Error, PtySessionNotFoundError):  # an unresponsive guest must not prevent a save
            await (await self._job(id)).kill()
        self._forget(id)

    async def _make_room(self) -> None:
        if len(self.state.processes) < pty_types.PTY_PROCESSES_MAX:
            return
        running = {job.id for job in await self._machine.sandbox.jobs() if not job.info.done}
        all = [(id, p.last_used, p.job not in running) for id, p in self.state.processes.items()]
        if (id := pty_types.process_id_to_prune_from_meta(all)) is not None:
            await self._terminate(id)

    async def _collect(self, id: int, wait_ms: int, max_tokens: int | None) -> PtyExecUpdate:
        """Reads until the process ends or the time is up. A call that fails or is cancelled consumes nothing."""
        async with self._read_locks.setdefault(id, asyncio.Lock()):
            process, job = self._process(id), await self._job(id)
            deadline = time.monotonic() + wait_ms / 1000
            out, err = (codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2))
            offsets, text = (process.stdout_offset, process.stderr_offset), _Clipped()
            while True:
                read = await job.read(*offsets, wait=max(0, round(deadline - time.monotonic(), 3)))
                offsets = read.stdout_offset, read.stderr_offset
                if read.dropped:
                    text.add(f"\n[{read.dropped} bytes of output were dropped]\n")
                text.add(out.decode(read.stdout, read.end) + err.decode(read.stderr, read.end))
                if read.end or time.monotonic() >= deadline and not read.job.done:
                    break
            # Step back over an incomplete UTF-8 character, so that it is read again with its remaining bytes.
            process.stdout_offset = offsets[0] - len(out.getstate()[0])
            process.stderr_offset = offsets[1] - len(err.getstate()[0])
            if read.end:
                self._forget(id)
        shown, tokens = pty_types.truncate_text_by_tokens(str(text), max_tokens)
        return PtyExecUpdate(None if read.end else id, shown.encode(), read.job.exit_code if read.end else None, tokens)


class _Clipped:
    """Keeps the start and the end of a text, up to MAX_UPDATE characters in all."""

    def __init__(self) -> None:
        self._head, self._tail, self._length = "", "", 0

    def add(self, text: str) -> None:
        room = MAX_UPDATE // 2 - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-MAX_UPDATE // 2 :]
        self._length += len(text)

    def __str__(self) -> str:
        gap = self._length - len(self._head) - len(self._tail)
        return self._head + (f"\n[{gap} characters of output were dropped]\n" if gap else "") + self._tail


def _milliseconds(seconds: float | None, default: float) -> int:
    return int(1000 * (default if seconds is None else seconds))
