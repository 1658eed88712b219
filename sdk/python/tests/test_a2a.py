"""The published a2a-pack, through our adapter and through its own HTTP client."""

import asyncio
import http.server
import json
import threading
import time
from asyncio import run

import httpx
import pytest
from a2a_pack import sandbox as a2a

import wsfs
from wsfs.a2a import SandboxClient

SMALL = {"image": "busybox:host", "memory_mib": 256}  # as in the other tests, whose template spares a boot


@pytest.fixture
def ours(snapd):
    return SandboxClient(snapd.url, snapd.key)


@pytest.fixture
def theirs(snapd):
    return a2a.HttpSandboxClient(snapd.url + "/a2a", auth_token=snapd.key, grant_token="ignored")


@pytest.fixture
def port():
    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"hello")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


def stored(snapd, workspace, path):
    return httpx.get(
        f"{snapd.url}/v1/workspaces/{workspace}/content",
        params={"path": path},
        headers={"Authorization": "Bearer " + snapd.key},
        trust_env=False,
        timeout=120,
    ).text


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_adapter(snapd, client, ours, port):
    # Each call has an event loop of its own, as under a2a-pack's blocking backends.
    host, labels = f"mirror.test:{port}", {"run": "a2a"}
    spec = a2a.SandboxSpec("a2a-ours", **SMALL, workspace="a2a-ours", secrets=("TOKEN",), egress=(host,), labels=labels)
    box = run(ours.create(spec))
    assert isinstance(ours, a2a.SandboxClient) and isinstance(box, a2a.SandboxHandle)
    assert box.name in run(ours.list()) and client.sandbox(box.name).info.labels == labels
    assert run(box.shell(f"wget -qO- http://{host}; echo $TOKEN")).output == f"hello{snapd.token}\n"
    assert run(box.shell("dd if=/dev/zero bs=840000 count=10 status=none; echo; echo last >&2")).truncated
    assert run(box.exec("echo", ["$HOME", "a  b"])) == a2a.ExecResult("$HOME a  b\n")
    assert run(run(ours.get(box.name)).logs(tail=1)) == "$HOME a  b\n"
    assert run(box.shell("printf kept > file; echo no >&2; exit 3")) == a2a.ExecResult("", "no\n", 3)
    client.sandbox(box.name).pause()
    assert run(box.logs(tail=1)) == "no\n" and client.sandbox(box.name).info.state == "paused"

    for end in (box.stop, box.stop, box.kill):
        run(end())
        assert client.sandbox(box.name).info.state == "stopped"
    assert stored(snapd, "a2a-ours", "file") == "kept" and run(box.logs(tail=1)) == "no\n"
    for _ in range(2):
        run(ours.remove(box.name))
        run(box.stop())
    with pytest.raises(wsfs.errors.NotFoundError):
        run(ours.get(box.name))

    box = run(ours.create(a2a.SandboxSpec("a2a-closed", **SMALL)))
    denied = run(box.shell(f"echo ${{TOKEN-none}}; wget -qO- http://{host}"))
    assert denied.stdout == "none\n" and not denied.ok
    run(box.kill())
    assert client.sandbox(box.name).info.state == "stopped"
    run(ours.remove(box.name))


def test_their_http_client(snapd, client, theirs):
    box = run(theirs.create(a2a.SandboxSpec("a2a-theirs", **SMALL, labels={"run": "http"})))
    assert box.name in run(theirs.list())
    assert run(box.exec("printf", ["\\377é"])) == a2a.ExecResult("\ufffdé")
    assert run(box.exec("no-such-program")).exit_code == 127
    late = run(box.shell("sleep 600", timeout=0.2))
    assert late.exit_code == 124 and "timed out" in late.stderr
    client.sandbox(box.name).pause()
    assert run(box.shell("printf kept > file")).ok

    with pytest.raises(a2a.SandboxRuntimeError, match="status=409.*busy"):
        run(theirs.run_shell("true", **SMALL, workspace="agent-a2a-theirs"))
    with pytest.raises(a2a.SandboxRuntimeError, match="status=400.*volumes"):
        run(theirs.run_shell("true", **SMALL, volumes=["a:/a"]))
    with pytest.raises(a2a.SandboxRuntimeError, match="status=401"):
        run(a2a.HttpSandboxClient(snapd.url + "/a2a").list())

    run(box.stop())
    run(box.kill())
    run(theirs.remove(box.name))
    assert box.name not in run(theirs.list())
    assert stored(snapd, "agent-a2a-theirs", "file") == "kept"
    entries = [json.loads(line) for line in snapd.audit_log.read_text().splitlines()]
    calls = {(e["action"], e.get("labels", {}).get("run")) for e in entries if e.get("sandbox") == box.name}
    assert calls >= {("a2a.create", "http"), ("a2a.exec", "http"), ("a2a.delete", "http")}


@pytest.mark.long
def test_one_shots_queue_and_clean_up(snapd, client, ours, theirs, python_image):
    shared = {"workspace": "a2a-shared", "labels": {"one-shot": "yes"}}

    def sandboxes():
        return client.sandboxes(shared["labels"])

    def has_begun():
        return any(box.info.state == "running" and box.exec("test -e log").exit_code == 0 for box in sandboxes())

    async def scenario():
        endless = asyncio.create_task(theirs.run_shell("printf a >> log; sleep 600", **SMALL, **shared))
        await asyncio.to_thread(until, has_begun)
        queued = asyncio.gather(
            ours.run_shell("printf b >> log", **SMALL, timeout_seconds=None, **shared),
            ours.run_python("print(open('log', 'a').write('b'))", image=python_image, **shared),
            theirs.run_python("print(open('log', 'a').write('b')); exit(3)", image=python_image, **shared),
        )
        endless.cancel()
        return await queued

    assert run(scenario()) == [a2a.ExecResult(""), a2a.ExecResult("1\n"), a2a.ExecResult("1\n", exit_code=3)]
    assert sandboxes() == [] and stored(snapd, "a2a-shared", "log") == "abbb"
