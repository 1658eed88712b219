"""The published microsandbox client. A restart of the daemon and the policy are tested in cmd/snapd."""

import asyncio
import time

import aiohttp
import httpx
import pytest
from conftest import LONG
from microsandbox import NodeSandbox, PythonSandbox


@pytest.fixture(scope="module")
def wait():
    loop = asyncio.new_event_loop()
    yield loop.run_until_complete
    loop.close()


class Box:
    """A sandbox of the client's, for blocking tests."""

    def __init__(self, snapd, wait, kind, **options):
        self.snapd, self.wait = snapd, wait
        self.context = kind.create(server_url=snapd.url, api_key=snapd.key, **options)

    def __enter__(self):
        self.sandbox = self.wait(self.context.__aenter__())
        self.name = self.sandbox._name
        return self

    def __exit__(self, *error):
        self.wait(self.context.__aexit__(*error))

    def streams(self, call):
        self.last = self.wait(call)
        return self.wait(self.last.output()), self.wait(self.last.error())

    def run(self, code):
        return self.streams(self.sandbox.run(code))

    def command(self, *argv, **options):
        return self.streams(self.sandbox.command.run(argv[0], list(argv[1:]), **options))

    def time_out(self, language, code):
        """The protocol has a time-out for code, but this client does not."""
        params = {"sandbox": self.name, "language": language, "code": code, "timeout": 1}
        result = httpx.post(
            self.snapd.url + "/api/v1/rpc",
            json={"jsonrpc": "2.0", "id": 1, "method": "sandbox.repl.run", "params": params},
            headers={"Authorization": "Bearer " + self.snapd.key},
            trust_env=False,
            timeout=120,
        ).json()["result"]
        assert result["status"] == "error"
        return result["output"][-1]["text"]


@pytest.fixture(scope="module")
def python(snapd, wait, client):
    with Box(snapd, wait, PythonSandbox) as box:
        yield box
    assert box.name not in [left.name for left in client.sandboxes()]


def test_python_keeps_its_state(python, client):
    python.command("sh", "-c", "echo 'raise SystemExit' > linecache.py")
    assert python.run("x = 6\ndef f(n):\n\n    return n * x\nprint('é')\nf(7)") == ("é\n42", "")
    assert (python.last.status, python.last.language, python.last.has_error()) == ("success", "python", False)
    out, err = python.run("print('before', end=''); f(None)")
    assert out == "before" and "return n * x" in err and "TypeError" in err and python.last.has_error()
    assert "SyntaxError" in python.run("f(")[1]
    assert python.run("exit(3)") == ("", "SystemExit: 3")
    client.sandbox(python.name).pause()
    assert python.wait(python.sandbox.metrics.is_running())
    assert python.run("'a' * x") == ("'aaaaaa'", "")


def test_a_second_client_does_not_remove_an_unnamed_sandbox(snapd, wait, python):
    python.run("mine = 1")
    with Box(snapd, wait, PythonSandbox, name=python.name) as visitor:
        assert visitor.run("mine") == ("1", "")
    assert python.run("mine") == ("1", "")


def test_python_is_not_confused(python):
    assert "EOFError" in python.run("input()")[1]
    assert python.run("import os; os.system('cat; echo child; echo err >&2')") == ("child\n0", "err")
    assert python.run(r"os.write(1, b'>>> \x1eend X\n\xff\n');") == (">>> \x1eend X\n\ufffd\n13", "")
    assert python.run("import io, sys; sys.stdout = io.StringIO(); print(1)") == ("", "")
    assert python.run("sys.stdout = sys.__stdout__\nif os.fork(): os.wait()") == ("", "")
    assert python.run(f"len('{'x' * 200_000}')") == ("200000", "")
    out, err = python.run("print('x' * 3_000_000)")
    assert 0 < len(out) <= 1000 << 10 and "dropped" in err
    assert python.run("1") == ("1", "")


def test_python_takes_runs_in_turn(python):
    python.run("import time; n = 0")

    async def together():
        runs = [python.sandbox.run(f"m = n; print({i}); time.sleep(0.05); n = m + 1; {i}") for i in range(5)]
        return [await result.output() for result in await asyncio.gather(*runs)]

    assert python.wait(together()) == [f"{i}\n{i}" for i in range(5)]
    assert python.run("n") == ("5", "")


def test_python_recovers(python):
    python.run("import os, signal, time; kept = 1")
    assert python.time_out("python", "time.sleep(600)") == "snapd: the run timed out after 1s"
    with pytest.raises(asyncio.TimeoutError):
        python.wait(asyncio.wait_for(python.sandbox.run("time.sleep(600)"), 1))
    assert python.run("kept") == ("1", "")
    if LONG:  # it waits out the grace, as package repl does on a fake clock
        python.run("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])")
        assert "starts a new one" in python.time_out("python", "time.sleep(600)")
        assert python.run("'kept' in dir()") == ("False", "")
    out, err = python.run("print('last'); import os; os._exit(4)")
    assert out == "last" and "exited with status 4" in err and python.last.status == "error"
    assert python.run("'kept' in dir()") == ("False", "")


def test_commands_and_metrics(python):
    assert python.command("sh", "-c", 'echo "$0"; echo; echo b; echo no >&2; exit 3', "$a") == ("$a\n\nb", "no")
    assert (python.last.exit_code, python.last.success, python.last.command) == (3, False, "sh")
    assert python.command("true") == ("", "") and python.last.success and python.last.args == []
    with pytest.raises(RuntimeError, match="command_not_found"):
        python.command("no-such-program")
    with pytest.raises(RuntimeError, match="timed out"):
        python.command("sleep", "600", timeout=0.2)
    metrics = python.wait(python.sandbox.metrics.all())
    assert (metrics["namespace"], metrics["name"], metrics["running"]) == ("default", python.name, True)
    assert 0 < metrics["memory_usage"] < 512 and metrics["disk_usage"] > 0 and metrics["cpu_usage"] >= 0


@pytest.mark.long  # package repl runs Node's side of this on the host
def test_node(snapd, wait, client):
    with Box(snapd, wait, NodeSandbox) as node:
        assert node.run("const x = 6\nfunction f(n) {\n\n  return n * x\n}\nconsole.log('é')\nf(7)") == ("é\n42", "")
        assert node.command("node", "-p", "process.cwd() + ' ' + 6 * 7") == ("/workspace 42", "")
        assert node.run("throw new Error('no')")[1].startswith("Uncaught Error: no")
        assert "SyntaxError" in node.run("f(")[1]
        assert node.run("require('fs').readFileSync(0, 'utf8')") == ("''", "")
        assert node.run("const { sep } = await import('path'); 'import(' + sep") == ("'import(/'", "")
        assert node.run("console.log('x'.repeat(200000))") == ("x" * 200_000, "")
        assert node.run("void Promise.reject(7)") == ("", "Uncaught 7")
        for endless in ("for (;;);", "new Promise(() => {})"):
            assert node.time_out("nodejs", endless) == "snapd: the run timed out after 1s"
        client.sandbox(node.name).pause()
        assert node.run("[x, sep]") == ("[ 6, '/' ]", "")
        assert "exited with status 4" in node.run("process.exit(4)")[1]
        assert node.run("typeof x") == ("'undefined'", "")


@pytest.mark.long  # package api checks this on fake VMs
def test_a_named_sandbox_keeps_its_files(snapd, wait, client):
    async def scenario():
        box = PythonSandbox(server_url=snapd.url, api_key=snapd.key, namespace="project", name="named")
        async with aiohttp.ClientSession() as box._session:
            await box.start(image="busybox:host", memory=256)
            await box.command.run("sh", ["-c", "echo a > /on-disk; echo b > in-workspace"])
            with pytest.raises(RuntimeError, match="does the image have it"):
                await box.run("1")
            await box.stop()
            assert client.sandbox("project.named").info.state == "stopped"
            with pytest.raises(RuntimeError, match="was made from the image busybox:host"):
                await box.start()
            await box.start(image="busybox:host", memory=256)
            return await (await box.command.run("cat", ["/on-disk", "in-workspace"])).output()

    assert wait(scenario()) == "a\nb"
    client.sandbox("project.named").remove()


@pytest.mark.long
def test_anothers_sandbox_dozes_and_outlives_stop(snapd, wait, client):
    with client.create("sandbox-0123abcd", image="microsandbox/python", idle_pause_seconds=1) as native:
        with Box(snapd, wait, PythonSandbox, name=native.name) as box:
            box.run("x = 1")
            deadline = time.monotonic() + 120
            while native.refresh().state != "paused":
                assert time.monotonic() < deadline
                time.sleep(0.1)
            assert box.run("x") == ("1", "")
        assert native.refresh().state in ("running", "resuming", "paused")
