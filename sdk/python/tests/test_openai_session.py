"""The calls of an OpenAI Agents session, on one shared sandbox."""

from __future__ import annotations

import io
import tarfile
from collections.abc import AsyncIterator
from pathlib import Path

import httpx
import pytest
from agents.editor import ApplyPatchOperation
from agents.sandbox import Manifest, SandboxPathGrant, errors
from agents.sandbox.entries import Dir, File
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient
from agents.sandbox.session import SandboxSession, pty_types
from agents.sandbox.types import Group, User
from openai_support import backend, options, s3_mount, sh, tar_of, until

from wsfs.openai_agents import _commands

pytestmark = pytest.mark.anyio

ROOT = "/srv/project"


@pytest.fixture(scope="module")
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture(scope="module")
async def session(snapd) -> AsyncIterator[SandboxSession]:
    bucket = snapd.bucket
    bucket.put("openai/in/given", b"from the bucket")
    manifest = Manifest(
        root=ROOT,
        entries={
            "note": File(content=b"hello"),
            "scratch": File(content=b"not kept", ephemeral=True),
            "data": Dir(children={"in": s3_mount(bucket.name, "openai/in")}),
            "out": s3_mount(bucket.name, "openai/out", read_only=False),
        },
        environment={"value": {"GREETING": "hi there"}},
        groups=[Group(name="crew", users=[User(name="ann")])],
        extra_path_grants=(
            SandboxPathGrant(path="/tmp"),
            SandboxPathGrant(path="/bin", read_only=True),
        ),
    )
    chosen = options(
        exposed_ports=(8000,), labels={"suite": "openai"}, ttl_s=3000, secrets=("TOKEN",), egress=("mirror.test",)
    )
    async with await backend(snapd).create(manifest=manifest, options=chosen) as session:
        yield session


async def test_options_reach_the_daemon(session, client):
    info = client.sandbox(session.state.sandbox_name).info
    assert (info.workspace_path, info.memory_mib, info.ttl_seconds) == (ROOT, 256, 3000)
    assert (info.labels, info.secrets, info.egress) == ({"suite": "openai"}, ["TOKEN"], ["mirror.test"])


async def test_exec(session):
    result = await session.exec('pwd; echo "$GREETING"; cat note; printf "\\377" >&2; exit 3')
    assert result.stdout == f"{ROOT}\nhi there\nhello".encode()
    assert (result.stderr, result.exit_code) == (b"\xff", 3)
    assert (await session.exec("no-such-program", shell=False)).exit_code == 127
    assert await sh(session, "id -un; id -Gn", user=User(name="ann")) == "ann\nann crew\n"
    with pytest.raises(errors.ExecTimeoutError):
        await session.exec("sleep 600", timeout=0.2)
    with pytest.raises(errors.ExecTransportError, match="nobody-here"):
        await session.exec("true", user="nobody-here")


async def test_output_is_bounded(session, monkeypatch):
    monkeypatch.setattr(_commands, "MAX_EXEC_OUTPUT", 1000)
    with pytest.raises(errors.ExecTransportError, match="send its output to a file"):
        await session.exec("yes")
    monkeypatch.setattr(_commands, "MAX_UPDATE", 8)
    update = await session.pty_exec_start("printf 0123456789", yield_time_s=30)
    assert update.output == b"0123\n[2 characters of output were dropped]\n6789"
    await sh(session, "while pidof yes; do sleep 0.1; done")


async def test_files(session):
    await session.write(Path("deep/er/file"), io.BytesIO(b"\x00\xffdata"))
    assert (await session.read(Path(ROOT, "deep/er/file"))).read() == b"\x00\xffdata"
    assert await session.read_bounded(Path("deep/er/file"), max_bytes=3) == b"\x00\xffd"
    assert [(e.path, e.size) for e in await session.ls("deep/er")] == [(f"{ROOT}/deep/er/file", 6)]
    with pytest.raises(errors.ApplyPatchDiffError, match="already exists"):
        await session.apply_patch(ApplyPatchOperation("create_file", "deep/er/file", "+new\n"))
    await session.rm("deep", recursive=True)
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("deep/er/file"))


async def test_a_stream_of_another_type_changes_nothing(session):
    class Numbers(io.IOBase):
        def read(self, size):
            return 7

    with pytest.raises(errors.WorkspaceWriteTypeError):
        await session.write(Path("note"), Numbers())
    with pytest.raises(errors.WorkspaceWriteTypeError):
        await session.hydrate_workspace(Numbers())
    assert (await session.read(Path("note"))).read() == b"hello"


async def test_files_as_a_user(session):
    await sh(session, "mkdir -m 777 open; echo secret > open/closed; chmod 600 open/closed")
    await session.mkdir("open/dir", user="ann")
    await session.write(Path("open/dir/hers"), io.BytesIO(b"x"), user="ann")
    assert await sh(session, "stat -c %U open/dir open/dir/hers") == "ann\nann\n"
    with pytest.raises(errors.WorkspaceArchiveReadError) as caught:
        await session.read(Path("open/closed"), user="ann")
    assert caught.value.context["reason"] == "permission_denied"
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        await session.write(Path("note"), io.BytesIO(b"x"), user="ann")


async def test_paths_stay_within_the_root_and_the_grants(session):
    await sh(session, "ln -s /etc /tmp/etc; ln -s /bin /tmp/bin; ln -s $PWD/note /tmp/note")
    assert (await session.read(Path("/tmp/note"))).read() == b"hello"
    for path in "../x", "/tmp/etc/passwd":
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path(path))
    with pytest.raises(errors.WorkspaceArchiveWriteError) as caught:
        await session.write(Path("/tmp/bin/new"), io.BytesIO(b"x"))
    assert caught.value.context["reason"] == "read_only_extra_path_grant"


async def test_terminal(session):
    # The two bytes of one character come in different calls.
    script = r"tty; printf 'ready\303'; read -s w; printf '\251 %s.' $w; exec sleep 600"
    update = await session.pty_exec_start(script, tty=True, yield_time_s=0.25)
    process = update.process_id
    assert (await until(session, update, b"ready")).startswith(b"/dev/pts/")
    update = await session.pty_write_stdin(session_id=process, chars="word\n")
    assert "é word.".encode() in await until(session, update, b".")
    update = await session.pty_write_stdin(session_id=process, chars="\x03", yield_time_s=30)
    assert (update.process_id, update.exit_code) == (None, 130)
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=process, chars="")


async def test_processes_without_a_terminal(session, monkeypatch):
    update = await session.pty_exec_start(
        "id -un >&2; seq 5000; exit 4", user="ann", yield_time_s=30, max_output_tokens=50
    )
    assert (update.process_id, update.exit_code) == (None, 4)
    assert len(update.output) < 500 < update.original_token_count
    assert (await session.pty_exec_start("no-such-program", shell=False)).exit_code == 127

    update = await session.pty_exec_start("sleep", "601", shell=False, yield_time_s=0)
    with pytest.raises(RuntimeError, match=r"^stdin is not available for this process$"):
        await session.pty_write_stdin(session_id=update.process_id, chars="x")
    monkeypatch.setattr(pty_types, "PTY_PROCESSES_MAX", 1)
    monkeypatch.setattr(pty_types, "PTY_PROCESSES_PROTECTED_RECENT", 0)
    newer = await session.pty_exec_start("sleep", "601", shell=False, yield_time_s=0)
    assert list(session.state.processes) == [newer.process_id]
    await session.pty_terminate_all()
    await sh(session, "while ps | grep -q 'sleep 60[1]'; do sleep 0.1; done")


async def test_ports(session):
    await sh(session, f"httpd -p 8000 -h {ROOT}")
    endpoint = await session.resolve_exposed_port(8000)
    async with httpx.AsyncClient(trust_env=False, timeout=60) as web:
        url = httpx.URL(endpoint.url_for("http")).copy_with(path="/note")
        assert (await web.get(url.copy_with(query=None))).status_code == 401
        assert (await web.get(url)).text == "hello"
    with pytest.raises(errors.ExposedPortUnavailableError):
        await session.resolve_exposed_port(8001)


async def test_s3_mounts_are_served_by_the_host(session, snapd):
    output = await sh(session, "cat data/in/given; echo made > out/made; ! touch data/in/new")
    assert output == "from the bucket"
    assert snapd.bucket.get("openai/out/made") == b"made\n"
    await session.apply_manifest(only_ephemeral=True)  # would look for rclone in the guest


async def test_persist_leaves_out_what_is_ephemeral(session):
    await sh(session, "touch log")
    session.register_persist_workspace_skip_path("log")
    with tarfile.open(fileobj=await session.persist_workspace()) as archive:
        names = set(archive.getnames())
    assert {"./note", "./data"} <= names
    assert not names & {"./scratch", "./log", "./data/in", "./out"}


async def test_hydrate_merges_and_leaves_no_workspace(session, client):
    await session.hydrate_workspace(tar_of({"added": b"new "}))
    assert await sh(session, "cat added note data/in/given") == "new hellofrom the bucket"
    assert not [w for w in client.workspaces() if w.name.startswith(session.state.sandbox_name)]


async def test_a_bad_archive_changes_nothing(session):
    with pytest.raises(errors.WorkspaceArchiveWriteError) as caught:
        await session.hydrate_workspace(tar_of({"note": b"changed", "../escape": b""}))
    context = caught.value.context
    assert (context["reason"], context["member"]) == ("unsafe_or_invalid_tar", "../escape")
    assert await sh(session, "cat note") == "hello"


async def test_archives_cross_to_and_from_the_local_backend(snapd, caplog):
    local = UnixLocalSandboxClient()
    there = await local.create(manifest=Manifest(entries={"d/local": File(content=b"theirs")}))
    try:
        await there.start()
        chosen = options(portable_archives=True, user="4321")
        async with await backend(snapd).create(manifest=Manifest(root=ROOT), options=chosen) as here:
            await here.hydrate_workspace(await there.persist_workspace())
            script = "ln d/local hard; ln -s $PWD/d/local inside; ln -s /bin/sh outside"
            assert await sh(here, f"cat d/local; {script}") == "theirs"
            await there.hydrate_workspace(await here.persist_workspace())
        root = Path(there.state.manifest.root)
        assert [(root / name).read_bytes() for name in ("hard", "inside")] == [b"theirs"] * 2
        assert not (root / "outside").is_symlink()
        assert "outside" in caplog.text
    finally:
        await there.shutdown()
        await local.delete(there)
