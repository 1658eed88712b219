"""How OpenAI Agents sessions start, end and resume, and what they leave behind."""

from __future__ import annotations

import asyncio
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import (
    AzureBlobMount,
    DockerVolumeMountStrategy,
    File,
    GCSMount,
    InContainerMountStrategy,
    LocalFile,
    MountpointMountPattern,
    S3Mount,
)
from agents.sandbox.snapshot import LocalSnapshot, LocalSnapshotSpec
from agents.sandbox.types import User
from agents.testing import ScriptedModel, assistant_message, function_call
from conftest import LONG
from openai_support import RCLONE, backend, options, s3_mount, sh, tar_of

import wsfs
from wsfs.openai_agents import SnapdSnapshot, SnapdSnapshotSpec

pytestmark = pytest.mark.anyio

NOTE = {"note": File(content=b"from the manifest\n")}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def agents(snapd, client):
    """The backend. A test must leave no sandbox or workspace behind."""

    def stored():
        return {thing.name for thing in [*client.sandboxes(), *client.workspaces()] if thing.name.startswith("agents-")}

    before = stored()
    yield backend(snapd)
    assert stored() == before


def saved(agents, session):
    return agents.deserialize_session_state(json.loads(json.dumps(agents.serialize_session_state(session.state))))


async def test_an_agent_continues_in_a_new_process(agents, snapd, client, tmp_path):
    file = tmp_path / "state.json"

    def run(which):
        argv = [sys.executable, Path(__file__).with_name("openai_agent_run.py"), which, file]
        env = snapd.env | {"OPENAI_AGENTS_DISABLE_TRACING": "true"}
        done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert "Process running with session ID" in run("first")["start"]
    assert snapd.key not in file.read_text()
    state = agents.deserialize_session_state(json.loads(file.read_text())["sandbox"]["session_state"])
    assert client.sandbox(state.sandbox_name).info.state == "paused"

    second = run("second")
    assert "/dev/pts/" in second["start"] + second["type"]
    assert "Process exited with code 0" in second["type"]
    assert "answer 42\r\nfinal\r\nadded" in second["type"]
    assert second["final"] == "done"
    (snapshot,) = [s for s in client.workspace(state.workspace).snapshots() if s.kind == "user"]
    assert client.workspace(state.workspace).at(snapshot.name).read("plan.txt") == b"final\n"
    await agents.destroy(state)
    await agents.destroy(state)


async def test_an_ordinary_run_leaves_only_the_frameworks_archive(agents, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    call = function_call("exec_command", {"cmd": "id -un", "yield_time_ms": 30_000}, call_id="who")
    model = ScriptedModel([[call], [assistant_message("done")]])
    agent = SandboxAgent(name="a", model=model, capabilities=[Shell()], run_as="ann")
    sandbox = SandboxRunConfig(client=agents, options={"memory_mib": 256})
    result = await Runner.run(agent, "go", run_config=RunConfig(sandbox=sandbox, tracing_disabled=True))
    assert result.new_items[1].output.endswith("\nann\n")
    assert len(list(tmp_path.rglob("*.tar"))) == 1


@pytest.mark.long
async def test_a_venv_survives_an_archive(agents, python_image, tmp_path):
    manifest = Manifest(entries={**NOTE, "scratch": File(content=b"again", ephemeral=True)})
    snapshot, chosen = LocalSnapshotSpec(base_path=tmp_path), options(image=python_image, memory_mib=None)
    async with await agents.create(snapshot=snapshot, manifest=manifest, options=chosen) as first:
        await sh(first, "python -m venv --without-pip env; rm note scratch")
    async with await agents.resume(saved(agents, first)) as second:
        script = "env/bin/python -c 'import sys; print(sys.prefix)'; ls; cat scratch"
        assert await sh(second, script) == "/workspace/env\nenv\nscratch\nagain"


async def test_a_durable_workspace_is_never_wiped(agents, client, tmp_path):
    manifest, chosen = Manifest(entries=NOTE, users=[User(name="ann")]), options(workspace="openai-durable")
    snapshot = LocalSnapshot(id="one", base_path=tmp_path)
    first = await agents.create(snapshot=snapshot, manifest=manifest, options=chosen)
    assert not await first.running()
    await first.start()
    await first.stop()
    await sh(first, "echo newer > note")  # than the archive and the manifest

    if LONG:  # a boot
        client.sandbox(first.state.sandbox_name).kill()
        assert not await first.running()
        await first.start()
        assert await sh(first, "cat note", user="ann") == "newer\n"

    client.sandbox(first.state.sandbox_name).remove()
    second = await agents.resume(saved(agents, first))
    await second.start()
    assert await sh(second, "cat note", user="ann") == "newer\n"
    await agents.delete(second)
    await agents.delete(second)
    await first.shutdown()
    with pytest.raises(errors.ExecTransportError, match="shut down"):
        await second.exec("true")

    async with await agents.create(snapshot=snapshot, manifest=manifest, options=chosen) as third:
        assert await sh(third, "cat note") == "newer\n"
    await agents.destroy(third.state)
    assert client.workspace("openai-durable").read("note") == b"newer\n"
    client.workspace("openai-durable").remove()


async def test_a_snapd_snapshot_continues_its_own_fork(agents, client):
    base = client.workspace("openai-base")
    base.hydrate(tar_of({"seed": b"seed\n"}))
    base.snapshot("v1")
    given = {"snapshot": SnapdSnapshot(id="chat-7", keep=2), "manifest": Manifest(entries=NOTE)}
    async with await agents.create(**given, options=options(workspace="openai-base@v1")) as first:
        await sh(first, "cat seed > note")
        await first.stop()
    async with await agents.create(**given, options=options()) as second:
        assert await sh(second, "cat note") == "seed\n"
    assert [s.kind for s in client.workspace("agents-chat-7").snapshots()].count("user") == 2
    assert [file.name for file in base.list()] == ["seed"]
    await agents.destroy(second.state)
    base.remove()


async def test_a_sandbox_that_cannot_be_saved_is_kept(agents, client, tmp_path):
    (tmp_path / "in-the-way").touch()
    snapshot = LocalSnapshotSpec(base_path=tmp_path / "in-the-way")
    session = await agents.create(snapshot=snapshot, manifest=Manifest(entries=NOTE), options=options())
    early = saved(agents, session)  # does not know of the start
    await session.start()
    await session.write(Path("note"), io.BytesIO(b"only here"))
    with pytest.raises(errors.SnapshotPersistError):
        await session.stop()
    await agents.delete(session)
    assert client.sandbox(session.state.sandbox_name).info.state == "paused"

    (tmp_path / "in-the-way").unlink()
    async with await agents.resume(early) as again:
        assert await sh(again, "cat note") == "only here"


@pytest.mark.long
async def test_a_failed_hook_does_not_cost_the_workspace(agents, client, tmp_path):
    async def hook():
        raise RuntimeError("the model is busy")

    session = await agents.create(snapshot=LocalSnapshotSpec(base_path=tmp_path), options=options())
    await session.start()
    await sh(session, "echo only-copy >file")
    session.register_pre_stop_hook(hook)
    with pytest.raises(RuntimeError, match="busy"):
        await session.aclose()
    kept = client.sandbox(session.state.sandbox_name)
    assert kept.info.state == "paused"
    await agents.destroy(session.state)


async def test_a_cancelled_create_leaves_nothing(agents, client):
    before = {box.name for box in client.sandboxes()}
    making = asyncio.create_task(agents.create(options=options()))
    while not making.done() and {box.name for box in client.sandboxes()} == before:
        await asyncio.sleep(0.01)
    if making.cancel():
        with pytest.raises(asyncio.CancelledError):
            await making
    else:
        await agents.delete(making.result())
    assert {box.name for box in client.sandboxes()} <= before


async def test_a_bucket_as_the_root_and_an_idle_pause(agents, snapd, client, tmp_path):
    chosen = options(workspace=snapd.bucket.url("openai/root"), idle_pause_s=3000, expire_paused_s=4000)
    async with await agents.create(snapshot=LocalSnapshotSpec(base_path=tmp_path), options=chosen) as session:
        assert client.sandbox(session.state.sandbox_name).pause().expire_paused_seconds == 4000
        assert await session.running()
        await sh(session, "echo woken > note")
    assert snapd.bucket.get("openai/root/note") == b"woken\n"
    assert not list(tmp_path.iterdir())


async def test_a_failed_start_leaves_nothing(agents):
    manifest = Manifest(entries={"x": LocalFile(src=Path("no-such-file"))})
    session = await agents.create(snapshot=SnapdSnapshotSpec(), manifest=manifest, options=options())
    with pytest.raises(errors.LocalFileReadError):
        await session.start()
    await session.aclose()
    with pytest.raises(errors.WorkspaceStartError, match="memory"):
        await agents.create(snapshot=SnapdSnapshotSpec(), options=options(memory_mib=1))


async def test_the_guests_own_mounts_come_off_in_order(agents, snapd):
    # Stand-ins for the helpers record their calls, and fail once told to.
    helper = (
        b'#!/bin/sh\nfor last; do :; done; echo "${0##*/} ${last#/workspace/}" >> /tmp/calls; ! test -e /tmp/fail\n'
    )
    strategy = InContainerMountStrategy(pattern=MountpointMountPattern())
    entries = {
        "bin/mount-s3": File(content=helper),
        "bin/fusermount3": File(content=helper.replace(b"! test -e /tmp/fail", b"")),
        "outer": GCSMount(bucket="a", mount_strategy=strategy),
        "outer/inner": GCSMount(bucket="b", mount_strategy=strategy),
        "hosts": s3_mount(snapd.bucket.name, "openai/order"),
    }
    manifest = Manifest(entries=entries, environment={"value": {"PATH": "/workspace/bin:/bin"}})
    async with await agents.create(manifest=manifest, options=options()) as session:
        await sh(session, "rm /tmp/calls")
        (await session.persist_workspace()).close()
        calls = await sh(session, "cat /tmp/calls; touch /tmp/fail")
        assert calls == "fusermount3 outer/inner\nfusermount3 outer\nmount-s3 outer\nmount-s3 outer/inner\n"

        with pytest.raises(errors.WorkspaceArchiveWriteError) as caught:
            await session.hydrate_workspace(io.BytesIO(b"not an archive"))
        assert isinstance(caught.value.cause, errors.MountCommandError)
        assert len(caught.value.context["additional_remount_errors"]) == 1
        assert not await session.running()


@pytest.mark.parametrize(
    ("mount", "way_out"),
    [
        (s3_mount("b", "p", access_key_id="id", secret_access_key="hunter2"), "without keys"),
        (s3_mount("b", "p", endpoint_url="http://me:hunter2@other.test"), "without keys"),
        (s3_mount("b", "p", endpoint_url="http://other.test"), "mount_profiles"),
        (s3_mount("b", "p", mount_path=Path("/workspace")), "workspace='s3://"),
        (AzureBlobMount(account="a", container="c", account_key="hunter2", mount_strategy=RCLONE), "without keys"),
        (S3Mount(bucket="b", mount_strategy=DockerVolumeMountStrategy(driver="rclone")), "InContainerMountStrategy"),
    ],
)
async def test_mounts_that_are_refused(agents, mount, way_out):
    manifest = Manifest(entries={"m": mount}).with_in_container_mount_credential_exposure_acknowledged("m")
    sandbox = SandboxRunConfig(client=agents, manifest=manifest, snapshot=SnapdSnapshotSpec())
    agent = SandboxAgent(name="a", model=ScriptedModel([]), capabilities=[Shell()])
    with pytest.raises(errors.MountConfigError, match=way_out) as caught:
        await Runner.run(agent, "go", run_config=RunConfig(sandbox=sandbox, tracing_disabled=True))
    assert "hunter2" not in repr(caught.value)


async def test_other_bad_input(agents, snapd):
    with pytest.raises(ValueError, match="cannot name a user"):
        await agents.create(manifest=Manifest(users=[User(name="a:b")]))
    with pytest.raises(ValueError, match="a bucket has no snapshots"):
        await agents.create(snapshot=SnapdSnapshotSpec(), options=options(workspace="s3://b/p"))
    with pytest.raises(errors.WorkspaceStartError, match="no-such-profile"):
        manifest = Manifest(entries={"m": s3_mount(snapd.bucket.name, "p")})
        await agents.create(manifest=manifest, options=options(mount_profiles={snapd.bucket.name: "no-such-profile"}))
    with pytest.raises(ValueError, match="memory"):
        options(memory=256)
    with pytest.raises(wsfs.errors.IncompatibleError, match="newer version"):
        agents.deserialize_session_state({"type": "snapd", "version": 2})
