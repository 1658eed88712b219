"""Commands, terminals, files and watches through E2B's published SDKs, in a real VM."""

import subprocess
import time

import httpx
import pytest
from conftest import PATIENCE, ROOT, SDK, tool
from e2b import AuthenticationException, CommandExitException, FileType, PtySize, Sandbox

import wsfs


def test_from_python(e2b_daemon, e2b_sandbox):
    commands, files, pty = e2b_sandbox.commands, e2b_sandbox.files, e2b_sandbox.pty
    files.make_dir("envd")
    watch = files.watch_dir("envd", recursive=True)

    def changes():
        return [(event.type.value, event.name) for event in watch.get_new_events()]

    files.write("envd/a.txt", "old", metadata={"by": "python"})
    assert changes() == [("create", "a.txt"), ("chmod", "a.txt"), ("write", "a.txt")]
    files.write("~/envd/a.txt", "text", metadata={"kind": "new"})
    assert changes() == [("write", "a.txt")]

    # The home directory is another filesystem, and only root may write here.
    moved = files.rename("envd/a.txt", "/opt/envd/a.txt")
    assert (moved.type, moved.owner, moved.group, moved.metadata) == (FileType.FILE, "user", "user", {"kind": "new"})
    assert changes() == [("remove", "a.txt")]
    assert [entry.path for entry in files.list("/opt/envd")] == ["/opt/envd/a.txt"]
    url = e2b_sandbox.download_url("/opt/envd/a.txt")
    assert httpx.get(url, headers={"Range": "bytes=1-2"}, trust_env=False, timeout=PATIENCE).text == "ex"
    with pytest.raises(AuthenticationException):
        files.exists("envd", user="stranger")
    watch.stop()

    # A process keeps its stdin when its caller leaves, and waits for one who joins it.
    first = commands.run("read n; echo $$ $GREETING $PWD; head -c $n /dev/zero", background=True, stdin=True, timeout=0)
    first.disconnect()
    again = commands.connect(first.pid, timeout=0)
    commands.stream_input(first.pid, ["1200", "000\n"], timeout=PATIENCE)
    assert again.wait().stdout == f"{first.pid} hello /home/user\n" + "\0" * 1_200_000

    terminal = pty.create(PtySize(rows=24, cols=80), user="root", timeout=0)
    pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    pty.send_stdin(terminal.pid, b"echo $(stty size) $PWD $((6*7))\n")
    shown = b""
    for _, _, data in terminal:
        if b" 42\r\n" in (shown := shown + data):
            break
    assert b"30 100 /root 42" in shown
    assert pty.kill(terminal.pid)
    with pytest.raises(CommandExitException) as killed:
        terminal.wait()
    assert killed.value.exit_code == -1


def test_from_node(e2b_daemon, e2b_sandbox):
    tool("npm")
    subprocess.run([ROOT / "scripts/node-env.sh", "sdk/python/tests/node"], check=True)
    done = subprocess.run(
        [tool("node"), "--input-type=module", "-", e2b_sandbox.sandbox_id],
        input=(SDK / "tests/node/e2b.mjs").read_text(),
        cwd=SDK / "tests/node",
        env=e2b_daemon.env,
        capture_output=True,
        text=True,
        timeout=5 * PATIENCE,
    )
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


@pytest.mark.long
def test_a_watch_sees_a_restore_and_outlasts_a_pause(e2b_daemon):
    with Sandbox.create(timeout=3600, request_timeout=5 * PATIENCE) as sandbox:
        process = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
        sandbox.files.make_dir("dir")
        watch = sandbox.files.watch_dir("dir")
        sandbox.pause()
        sandbox.connect()

        def changes():
            return {(event.type.value, event.name) for event in watch.get_new_events()}

        sandbox.commands.send_stdin(process.pid, "text")
        with wsfs.Client(e2b_daemon.url, e2b_daemon.key) as client:
            native = client.sandbox(sandbox.sandbox_id)
            native.snapshot("before")
            sandbox.commands.run("echo >dir/new", timeout=0)
            assert changes() == {("create", "new"), ("write", "new")}
            native.restore("before")
        seen, deadline = set(), time.monotonic() + PATIENCE
        while ("remove", "new") not in (seen := seen | changes()):
            assert time.monotonic() < deadline, seen
            time.sleep(0.1)
