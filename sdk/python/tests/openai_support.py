"""What the tests of the OpenAI Agents backend share. Importing it turns tracing off."""

from __future__ import annotations

import io
import tarfile
import time
from typing import Any

from agents import set_tracing_disabled
from agents.sandbox.entries import InContainerMountStrategy, RcloneMountPattern, S3Mount
from agents.sandbox.session import SandboxSession
from agents.sandbox.session.pty_types import PtyExecUpdate

from wsfs.openai_agents import SnapdSandboxClient, SnapdSandboxClientOptions

set_tracing_disabled(True)

RCLONE = InContainerMountStrategy(pattern=RcloneMountPattern())


def backend(snapd: Any) -> SnapdSandboxClient:
    return SnapdSandboxClient(snapd.url, snapd.key)


def options(**chosen: Any) -> SnapdSandboxClientOptions:
    return SnapdSandboxClientOptions(**{"image": "busybox:host", "memory_mib": 256, **chosen})


def s3_mount(bucket: str, prefix: str, **more: Any) -> S3Mount:
    return S3Mount(bucket=bucket, prefix=prefix, mount_strategy=RCLONE, **more)


async def sh(session: SandboxSession, script: str, **more: Any) -> str:
    """Returns the output of a script, which must succeed."""
    result = await session.exec(script, shell=["sh", "-ec"], **more)
    assert result.ok(), result.stderr
    return result.stdout.decode()


async def until(session: SandboxSession, update: PtyExecUpdate, text: bytes) -> bytes:
    """Returns a terminal's output from update on, once it holds text."""
    output, deadline = update.output, time.monotonic() + 120
    while text not in output:
        assert update.process_id and time.monotonic() < deadline, output
        # Ctrl-Q is not passed on, and spares the five seconds of an empty poll.
        update = await session.pty_write_stdin(session_id=update.process_id, chars="\x11")
        output += update.output
    return output


def tar_of(files: dict[str, bytes]) -> io.BytesIO:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    data.seek(0)
    return data
