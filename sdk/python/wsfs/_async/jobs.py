"""Jobs and terminals."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any

from .. import _local, _wire
from ..errors import CallTimeoutError, DisconnectedError, JobTimeoutError
from ..models import Chunk, JobInfo, Output, Result

if TYPE_CHECKING:
    from .sandbox import AsyncSandbox

POLL = 30.0


def check_timeout(job: JobInfo) -> None:
    if job.timed_out:
        error = JobTimeoutError(f"job {job.id} ran into its time-out, and was killed")
        error.job, error.result = job, job if isinstance(job, Result) else None
        raise error


class AsyncJob:
    """A command with all its descendants. It outlives its caller and a pause. `info` is its last known state."""

    def __init__(self, sandbox: AsyncSandbox, info: JobInfo) -> None:
        self.sandbox, self.info, self.id = sandbox, info, info.id
        self._api = sandbox._api
        self._path = sandbox._path + _wire.route("jobs", info.id)

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id} in {self.sandbox.name}>"

    def to_json(self) -> str:
        """Returns a handle that `attach_job` accepts in any process. It has neither the daemon's URL nor its key."""
        return _wire.save_handle(sandbox=self.sandbox.name, sandbox_id=self.sandbox.id, job=self.id)

    async def refresh(self) -> JobInfo:
        return await self._poll(0)

    async def _poll(self, wait: float) -> JobInfo:
        reply = await self._api.call("GET", self._path, query={"wait_seconds": wait}, wait=wait)
        self.info = _wire.decode(JobInfo, reply)
        return self.info

    async def wait(self, timeout: float | None = None) -> JobInfo:
        """Returns the finished job.

        After `timeout` seconds it raises CallTimeoutError, and the job continues. If the job's own time-out has killed
        it, it raises JobTimeoutError.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self.info.done:
            left = max(0, deadline - time.monotonic())
            if not (await self._poll(min(left, POLL))).done and left <= POLL:
                raise CallTimeoutError(f"job {self.id} has not ended within {timeout:g} s, and goes on")
        check_timeout(self.info)
        return self.info

    async def read(self, stdout_offset: int = 0, stderr_offset: int = 0, *, wait: float = 0) -> Output:
        """Returns some output from the offsets, after up to `wait` seconds (at most 300) for any, or for the end."""
        query = {"stdout_offset": stdout_offset, "stderr_offset": stderr_offset, "wait_seconds": wait}
        output = _wire.decode(Output, await self._api.call("GET", self._path + "/read", query=query, wait=wait))
        self.info = output.job
        return output

    @asynccontextmanager
    async def stream(self, stdout_offset: int = 0, stderr_offset: int = 0) -> AsyncIterator[AsyncJobStream]:
        """Follows the output from the offsets, as far back as the guest has it. The job outlives the `with` block."""
        query = {"stdout_offset": stdout_offset, "stderr_offset": stderr_offset}
        async with self._api.open("GET", self._path + "/output", query=query, wait=None) as reply:
            async with aclosing(self._api.events(reply)) as events:
                self.info = await first_event(events)
                yield AsyncJobStream(self, events)

    async def write(self, data: _local.AsyncSource, *, close: bool = False) -> None:
        """Writes to stdin, or types on the terminal, as fast as the job reads. `close` then ends its input."""
        await self._api.call("POST", self._path + "/stdin", query={"close": close}, source=data, kind="transfer")

    async def resize(self, rows: int, cols: int) -> None:
        await self._api.call("POST", self._path + "/resize", query={"rows": rows, "cols": cols}, repeatable=True)

    async def signal(self, number: int) -> None:
        """Sends a Linux signal to the job's process group."""
        await self._api.call("POST", self._path + "/signal", query={"signal": int(number)})

    async def kill(self) -> None:
        """Ends the job and all its descendants. It is harmless after the job's end."""
        await self._api.call("POST", self._path + "/signal", query={"signal": 9}, repeatable=True)


async def first_event(events: AsyncIterator[dict[str, Any]]) -> JobInfo:
    async for event in events:
        return _wire.decode(JobInfo, event["job"])
    raise DisconnectedError("the stream ended before it named its job")


class AsyncJobStream:
    """Iterates over a job's output. Once that has ended, `job.info` has the exit code."""

    def __init__(self, job: AsyncJob, events: AsyncIterator[dict[str, Any]]) -> None:
        self.job, self._events, self._ended = job, events, False

    async def __aiter__(self) -> AsyncGenerator[Chunk, None]:
        async for event in self._events:
            if "job" in event:
                self.job.info, self._ended = _wire.decode(JobInfo, event["job"]), True
            else:
                yield _wire.decode(Chunk, {**event, "job_id": self.job.id})
        if not self._ended:
            raise DisconnectedError(f"the stream ended before job {self.job.id} did, which may still run")
        check_timeout(self.job.info)
