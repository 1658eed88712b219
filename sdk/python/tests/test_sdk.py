"""The SDK against a real daemon."""

import asyncio
import contextlib
import dataclasses
import hashlib
import inspect
import io
import json
import random
import tarfile
import tracemalloc
from datetime import datetime, timezone

import httpx
import pytest
from conftest import LONG, PATIENCE

import wsfs
from wsfs import errors, models


@pytest.fixture(scope="module")
def box(client):
    options = {"env": {"A": "1"}, "labels": {"suite": "sdk"}, "secrets": ["TOKEN"], "read_only_paths": ["locked"]}
    with client.create(memory_mib=256, **options) as box:
        yield box


def tar_of(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def test_members_match_the_api(snapd):
    api = httpx.get(snapd.url + "/openapi.json", headers={"Authorization": "Bearer " + snapd.key}, trust_env=False)
    schemas = api.json()["components"]["schemas"]

    def members(schema):
        return {name for name in schemas[schema]["properties"] if not name.endswith("_base64")} - {"$schema"}

    def keywords(method):
        return {name.rstrip("_") for name in inspect.signature(method).parameters} - {"self"}

    assert keywords(wsfs.Client.create) == members("Spec")
    assert keywords(wsfs.Sandbox.fork) == members("ForkSpec") - {"from", "image", "disk_bytes", "if_absent"}
    assert keywords(wsfs.Sandbox.update) == members("Update") - {"id"}
    renamed = {"SandboxInfo": "Sandbox", "JobInfo": "Job", "WorkspaceInfo": "Workspace", "StoredFile": "File"}
    for name, model in vars(models).items():
        if dataclasses.is_dataclass(model) and name not in ("Timeouts", "Limits", "Chunk"):
            assert {field.name.rstrip("_") for field in dataclasses.fields(model)} <= members(renamed.get(name, name))


def test_exec(snapd, box):
    result = box.exec("echo $A $B $TOKEN $PWD; cat >&2; exit 3", env={"B": "2"}, cwd="/tmp", input=b"\0\xff")
    assert (result.exit_code, result.stdout, result.stderr) == (3, f"1 2 {snapd.token} /tmp\n".encode(), b"\0\xff")
    assert box.exec(["id", "-u"], user="1234").stdout == b"1234\n"
    capped = box.exec(["echo", "$A b"], max_output_bytes=2)
    assert (capped.stdout, capped.truncated) == (b"$A", True)
    with pytest.raises(errors.ExitError, match="why") as raised:
        box.exec("echo why >&2; exit 4", check=True)
    assert raised.value.result.exit_code == 4
    with pytest.raises(errors.CommandNotFoundError):
        box.exec(["no-such-program"])
    for bad in ({"timeout": 0}, {"env": {"A": "\udcff"}}):
        with pytest.raises(errors.InvalidArgumentError):
            box.exec("true", **bad)


def test_update(box):
    info = box.update(labels={"new": "1"}, ttl_seconds=36000, cpus=2)
    assert (info.labels["new"], info.ttl_seconds, info.pending) == ("1", 36000, models.Hardware(cpus=2))
    info = box.update(remove_labels=["new"], ttl_seconds=0, cpus=1)
    assert (info.labels, info.ttl_seconds, info.pending) == ({"suite": "sdk"}, 0, models.Hardware())


def test_a_job_times_out_and_a_call_does(box):
    with pytest.raises(errors.JobTimeoutError) as raised:
        box.exec("sleep 600", timeout=0.2)
    assert raised.value.result.timed_out
    with pytest.raises(errors.JobTimeoutError), box.stream("sleep 600", timeout=0.2) as stream:
        list(stream)
    with pytest.raises(errors.JobTimeoutError):
        box.spawn("sleep 600", timeout=0.2).wait()
    job = box.spawn(["sleep", "600"])
    with pytest.raises(errors.CallTimeoutError):
        job.wait(0.1)
    assert not job.refresh().done
    job.signal(15)
    assert job.wait(PATIENCE).exit_code == 143


def test_streams_and_background_jobs(box):
    got = {"stdout": b"", "stderr": b""}
    with box.stream("dd if=/dev/zero bs=150000 count=10 status=none; cat >&2; exit 2", input=b"in") as stream:
        for chunk in stream:
            assert chunk.offset == len(got[chunk.stream])
            got[chunk.stream] += chunk.data
    assert (got, stream.job.info.exit_code) == ({"stdout": bytes(1500000), "stderr": b"in"}, 2)

    job = box.spawn(["cat"], stdin=True)
    job.write(iter([b"one\n", b"two\n"]), close=True)
    with job.stream(stdout_offset=4) as stream:
        assert b"".join(chunk.data for chunk in stream) == b"two\n"
    assert job.read().end and job.id in [job.id for job in box.jobs()]
    assert b"".join(chunk.data for chunk in box.logs(job=job.id, tail=1)) == b"two\n"
    with pytest.raises(errors.StdinClosedError):
        job.write(b"more")


def test_checkpoints(client):
    with client.create(memory_mib=256, env={"A": "1"}, egress=["mirror.test"], checkpoint_every_seconds=3600) as box:
        box.files.write("/dev/shm/note", "before")
        made = box.checkpoint("ready", labels={"suite": "checkpoints"})
        assert (made.kind, made.cold, made.sandbox, made.env_names) == ("user", False, box.name, ["A"])
        assert [client.checkpoint("ready")] == client.checkpoints({"suite": None}, sandbox=box.name) == [made]

        box.files.write("/dev/shm/note", "after")
        info = box.rollback("ready")
        (kept,) = (c.name for c in client.checkpoints(sandbox=box.name) if c.kind == "replaced")
        assert (info.last_checkpoint, box.files.read("/dev/shm/note")) == ("ready", b"before")
        assert kept in info.notices[0]

        box.pause()
        with box.fork(cold=True, cpus=2, egress=[]) as copy:
            assert (copy.info.state, copy.info.cpus, copy.info.egress) == ("stopped", 2, [])
            assert (copy.info.memory_mib, copy.info.checkpoint_every_seconds) == (256, 3600)

    with pytest.raises(errors.InvalidArgumentError, match="--env A"):
        client.create(from_=kept)
    with client.create(from_=kept, env={"A": "1"}) as new:
        assert (new.info.from_, new.files.read("/dev/shm/note")) == (kept, b"after")
    for name in ("ready", kept):
        client.remove_checkpoint(name)
    with pytest.raises(errors.NotFoundError):
        client.checkpoint("ready")


def test_terminal(box):
    job = box.spawn("stty size; read word; stty size; echo got $word", terminal=(30, 100))
    first = job.read(wait=PATIENCE)
    job.resize(40, 120)
    job.write(b"keys\n")
    job.wait(PATIENCE)
    assert (first.stdout + job.read(first.stdout_offset).stdout).split() == b"30 100 keys 40 120 got keys".split()


def test_files(box):
    files, name, when = box.files, "a b&c=%2E?#\udcff", datetime(2020, 1, 2, 3, 4, 5, 600000, timezone.utc)
    info = files.write("dir/" + name, "héllo", mode=0o600, mod_time=when)
    assert (info.name, info.size, info.mode, info.mod_time) == (name, 6, 0o600, when)
    assert [entry.name for entry in files.list("dir")] == [name]
    assert [files.read(info.path, offset=3, length=n) for n in (None, 2, 0)] == [b"llo", b"ll", b""]
    files.write("empty", b"")
    assert files.read("empty") == b""
    for kind, call in [
        (PermissionError, lambda: files.as_user("1234").read(info.path)),
        (FileNotFoundError, lambda: files.write("no/parent", bytes(4 << 20), parents=False)),
        (IsADirectoryError, lambda: files.read("dir")),
        (FileExistsError, lambda: files.mkdir("dir")),
        (errors.NotEmptyError, lambda: files.remove("dir")),
        (errors.FileError, lambda: files.write("locked", b"x")),
    ]:
        with pytest.raises(kind):
            call()
    archive = io.BytesIO()
    assert files.pack("dir", archive, name="copy").files == 1
    files.mkdir("/tmp/x/y", parents=True)
    files.unpack("/tmp/x/y", archive.getvalue(), only="copy")
    assert files.read("/tmp/x/y/copy/" + name) == "héllo".encode()
    files.remove("dir", recursive=True)
    assert not files.exists("dir") and files.stat("dir", missing_ok=True).type == "missing"
    box.exec("mkdir /tmp/many; cd /tmp/many; touch $(seq 1001)", check=True)
    assert len({entry.name for entry in files.list("/tmp/many")}) == 1001


def test_a_failing_source_changes_nothing(box):
    def source():
        yield b"half"
        raise KeyError("the source")

    box.files.write("kept", b"old")
    with pytest.raises(KeyError):
        box.files.write("kept", source())
    assert box.files.read("kept") == b"old"


def test_transfers_take_constant_memory(client, tmp_path):
    data, workspace = random.Random(1).randbytes(24 << 20), client.workspace("sdk-large")
    (tmp_path / "in.tar").write_bytes(tar_of({"large": data}))
    tracemalloc.start()
    try:
        workspace.hydrate(tmp_path / "in.tar")
        summary = workspace.persist(tmp_path / "out.tar", compression="none")
        workspace.download("large", tmp_path / "large")
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()
    assert hashlib.sha256((tmp_path / "out.tar").read_bytes()).hexdigest() == summary.sha256
    assert (tmp_path / "large").read_bytes() == data


def test_ports_and_vitals(client, box):
    box.files.write("/tmp/www/index.html", "served")
    box.exec("httpd -p 8000 -h /tmp/www", check=True)
    port = box.expose(8000, ttl_seconds=600)
    assert httpx.get(port.url, trust_env=False, timeout=PATIENCE).text == "served"
    assert port.token not in repr(port) and port.expires > datetime.now(timezone.utc)
    assert [(p.guest_port, p.port, p.expires) for p in box.ports()] == [(8000, port.port, None)]
    assert httpx.get(port.base_url + "/", headers=port.headers, trust_env=False, timeout=PATIENCE).text == "served"
    assert box.expose_all().host.endswith(".localhost")
    box.unexpose(8000)
    box.unexpose_all()
    assert box.ports() == []
    with box.connect(8000) as tunnel:
        tunnel.write(b"GET / HTTP/1.0\r\nPadding: " + b"x" * 200 + b"\r\n\r\n")
        tunnel.close_write()
        assert b"".join(iter(tunnel.read, b"")).endswith(b"\r\n\r\nserved")
    with pytest.raises(errors.NotFoundError, match="nothing listens"), box.connect(8001):
        pass
    with box.connect_ssh() as tunnel:
        assert tunnel.read(1) == b"S"
    assert box.health(PATIENCE).healthy and box.stats().memory_limit_bytes == 256 << 20
    assert isinstance(box.console(), str) and client.health().driver == box.info.platform.driver
    assert [found.id for found in client.sandboxes({"suite": None})] == [box.id]
    assert client.sandboxes({"suite": "other"}) == []


def test_states_and_handles(client):
    with client.create("sdk-states", memory_mib=256) as box:
        job = box.spawn("read word; echo $word", stdin=True)
        with pytest.raises(errors.AlreadyExistsError):
            client.create(box.name)
        with client.create(box.name, if_absent=True) as same, client.sandbox(box.name):
            assert (same.id, same.made, box.made) == (box.id, False, True)
        assert box.pause().state == "paused"
        with pytest.raises(errors.WrongStateError):
            box.exec("true")
        box.check_resume()
        copy = box.fork()
        assert box.resume().state == "running"
        client.attach_job(job.to_json()).write(b"woken\n")
        assert job.read(wait=PATIENCE).stdout == b"woken\n"
        assert box.stop().state == "stopped"
        if LONG:  # a boot
            assert box.start().state == "running"
    with copy, copy.fork(box.name) as successor:
        for call in (lambda: client.attach(box.to_json()), lambda: client.attach_job(job.to_json()), box.kill):
            with pytest.raises(errors.ReplacedError):
                call()
        box.remove()
        assert successor.refresh().state == "paused"
        if LONG:  # another boot
            assert successor.resume(cold=True).state == "running" and all(job.info.done for job in successor.jobs())
        assert successor.kill().state == "stopped"
    with pytest.raises(errors.IncompatibleError):
        client.attach(json.dumps(json.loads(box.to_json()) | {"format": 2}))
    for bad in ("", "[]", '{"format": 1}', '{"format": 1, "sandbox": 1, "sandbox_id": 2}'):
        with pytest.raises(errors.InvalidArgumentError):
            client.attach(bad)


def test_tracked_jobs(client):
    with client.create(memory_mib=256, track_jobs=True) as box:
        job = box.exec("echo one > file")
        assert box.info.track_jobs and job.changed and not job.overlapped
        assert [(c.kind, c.path, c.overlapped_with) for c in box.diff(job=job.id, stat=True)] == [("added", "file", [])]
        changes = box.watch()
        position = next(changes)
        changes.close()
        assert box.restore_before_job(job.id) and box.exec("ls").stdout == b""
        with contextlib.closing(box.watch(cursor=position.cursor)) as changes:
            change = next(changes)
        assert (position.type, change.type, change.path) == ("position", "remove", "file")
        events = [(e.type, e.exit_code) for e in box.events() if e.job == job.id or e.type == "restore"]
        assert events == [("job-start", None), ("job-end", 0), ("restore", None)]


def test_history_and_archives(snapd, client):
    workspace, url = client.workspace("sdk-history"), snapd.bucket.url("sdk/archive.tar.zst")
    assert workspace.hydrate(tar_of({"a": b"1", "b.log": b"2"})).created
    assert workspace.snapshot("first", labels={"k": "v"}).labels == {"k": "v"}
    workspace.hydrate(io.BytesIO(tar_of({"c": b"3"})), merge=True)
    assert [(c.kind, c.path) for c in workspace.at("first").diff(workspace) if c.type == "file"] == [("added", "c")]
    assert list(workspace.at("first").changes(workspace)) == workspace.at("first").diff(workspace)
    [change] = workspace.at("first").changes(workspace, patch=True, paths=["c", "b.log"], exclude=["*.log"])
    assert (change.additions, change.patch.splitlines()[-2]) == (1, "+3")
    assert workspace.snapshots(paths=["c"]) == []
    kept = workspace.restore("first")
    assert {"first", kept} <= {snapshot.name for snapshot in workspace.snapshots()}
    fork = workspace.at(kept).fork("sdk-fork")
    assert [file.name for file in fork.list()] == ["a", "b.log", "c"]
    fork.hydrate(tar_of({"a": b"theirs", "d": b"4"}), merge=True)
    workspace.hydrate(tar_of({"a": b"ours"}), merge=True)
    with pytest.raises(errors.MergeConflictError) as refused:
        workspace.merge(fork)
    assert [note.path for note in refused.value.result.conflicts.first] == ["a"]
    merged = workspace.merge(fork, prefer="into", exclude=["c"])
    assert (merged.added.first[0].path, merged.settled.count) == ("d", 1)
    assert workspace.restore_paths(merged.kept, ["d"]).removed.count == 1
    fork.remove_ancestors()
    workspace.remove_ancestors()
    for source in fork, workspace.fork("sdk-unrelated", unrelated=True):
        with pytest.raises(errors.InvalidArgumentError, match="no common ancestor"):
            workspace.merge(source)
    summary = workspace.persist(url, exclude=["*.log"])
    assert summary.excluded.count == 1
    fork.hydrate(url, sha256=summary.sha256)
    with pytest.raises(errors.UnsafeArchiveError) as raised:
        fork.hydrate(tar_of({"../escape": b""}))
    assert (raised.value.member, raised.value.status) == ("../escape", 422)
    with pytest.raises(errors.UnsafeArchiveError):
        fork.hydrate(tar_of({"x": b"", "y": b""}), limits=models.Limits(max_members=1))
    assert [file.name for file in fork.list()] == ["a"]
    fork.remove()
    assert {w.name for w in client.workspaces()} & {"sdk-history", "sdk-fork"} == {"sdk-history"}
    assert client.gc(dry_run=True).live_bytes > 0
    usage = client.usage("sdk-history")
    assert sum(category.bytes for category in usage.categories) == usage.total_bytes
    assert [(owner.name, owner.parts[-1].kind) for owner in usage.owners] == [("sdk-history", "files")]


def test_import_and_export(snapd, client):
    workspace, url = client.workspace("sdk-transfer"), snapd.bucket.url("sdk/objects")
    snapd.bucket.put("sdk/objects/a", b"first")
    assert workspace.import_from(url).copied.count == 1 and workspace.read("a") == b"first"
    workspace.hydrate(tar_of({"a": b"ours"}), merge=True)
    snapd.bucket.put("sdk/objects/a", b"theirs")
    with pytest.raises(errors.ConflictError) as raised:
        workspace.export_to(url)
    assert [note.path for note in raised.value.result.conflicts.first] == ["a"]
    workspace.export_to(url, force=True)
    assert snapd.bucket.get("sdk/objects/a") == b"ours"


def test_images(client, python_image, registry):
    layer = tar_of({"file": b"x"})
    rootfs = {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]}
    config = json.dumps({"os": "linux", "architecture": "amd64", "rootfs": rootfs}).encode()
    manifest = json.dumps([{"Config": "config.json", "Layers": ["layer.tar"]}]).encode()
    saved = tar_of({"manifest.json": manifest, "config.json": config, "layer.tar": layer})
    (image,) = client.load_images(saved, name="registry.test/tiny:1")
    assert image.digest == "sha256:" + hashlib.sha256(config).hexdigest() and image in client.images()
    client.remove_image(image.name)
    assert image not in client.images()
    assert client.pull_image(python_image).name == registry["python"]


def test_async(snapd, box, tmp_path):
    async def pieces():
        yield b"as"
        yield b"ync"

    async def main():
        async with wsfs.AsyncClient(snapd.url, snapd.key) as client:
            same = await client.attach(box.to_json())
            await same.files.write("async/a", pieces())
            await same.files.download("async/a", tmp_path / "a")
            await same.files.write("async/b", tmp_path / "a")
            assert [entry.name async for entry in same.files.list("async")] == ["a", "b"]
            results = await asyncio.gather(*(same.exec(["cat", "async/" + name]) for name in "ab"))
            assert [result.stdout for result in results] == [b"async"] * 2
            async with same.stream("echo up; sleep 600") as stream:
                assert (await anext(aiter(stream))).data == b"up\n"
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(stream.job.wait(), 0.1)
            await stream.job.kill()
            assert (await stream.job.wait()).exit_code == 137
            archive = io.BytesIO()
            await same.persist(archive)
            await same.files.remove("async/a")
            await same.hydrate(archive.getvalue(), merge=True)
            assert await same.files.read("async/a") == b"async"

    asyncio.run(main())


def test_secrets(client):
    made = client.set_secret("from-python", "one", variable="KEY", hosts=["a.test"], labels={"a": "b"}, if_absent=True)
    assert (made.version, made.hosts, made.labels, made.created) == (1, ["a.test"], {"a": "b"}, made.updated)
    with pytest.raises(errors.AlreadyExistsError):
        client.set_secret("from-python", "two", if_absent=True)
    assert client.set_secret("from-python", "two").hosts == ["a.test"]
    assert client.set_secret("from-python", "three", hosts=[], if_exists=True).hosts == []
    assert client.secret("from-python") in client.secrets()
    assert (client.secret("TOKEN").operator, client.secret("TOKEN").created) == (True, None)
    assert client.remove_secret("from-python") == []
    with pytest.raises(errors.NotFoundError):
        client.secret("from-python")


def test_names_stay_names(client):
    for name in ("", ".", "..", "../workspaces", "a?b", "\udcff"):
        with pytest.raises((errors.InvalidArgumentError, errors.NotFoundError)):
            client.sandbox(name)
    with pytest.raises(errors.InvalidArgumentError, match="list of strings"):
        client.create(egress="example.com")


def test_a_wrong_key_is_not_shown(snapd):
    with wsfs.Client(snapd.url, "hunter2") as client, pytest.raises(errors.UnauthorizedError) as raised:
        client.sandboxes()
    assert "hunter2" not in repr([raised.value, client, vars(client), vars(client._api)])
