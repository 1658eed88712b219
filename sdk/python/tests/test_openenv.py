"""Every call of OpenEnv's sandbox protocols."""

import json
import time
from contextlib import suppress

import pytest
from conftest import PATIENCE

from wsfs import errors
from wsfs.openenv import ExecResult, SandboxBackend


def test_protocol(client):
    backend = SandboxBackend(client, memory_mib=256, user="1000:1000", env={"A": "backend"}, labels={"by": "test"})
    box = backend.create(timeout_s=1200, envs={"B": "sandbox"}, metadata={"episode": "7"})
    info = client.sandbox(box.sandbox_id).info
    assert (info.ttl_seconds, info.labels) == (1200, {"by": "test", "episode": "7"})

    said = box.exec("echo $HOME $PWD $A $B $C; touch made; printf '\\377' >&2; exit 3", envs={"C": "call"})
    assert said == ExecResult(3, "/home/user /home/user backend sandbox call\n", "\ufffd")
    assert box.exec("pwd", cwd="/tmp", timeout=None).stdout == "/tmp\n"
    assert box.exec("no-such-command").exit_code == 127
    with pytest.raises(TimeoutError):
        box.exec("sleep 600", timeout=0.2)

    box.write_text("/home/user/a/b/ü.txt", "grüß\r\n")
    assert box.read_text("a/b/ü.txt") == "grüß\r\n"
    assert [box.exists(path) for path in ("/home/user/made", "a", "missing", "made/x")] == [True, True, False, False]
    with pytest.raises(FileNotFoundError):
        box.read_text("missing")

    waiter = box.start_bg("until test -e go; do sleep 0.1; done; echo $$ > pid; exit $N", envs={"N": "5"}, cwd="a")
    sleeper = box.start_bg("sleep 600")
    with pytest.raises(TimeoutError):
        waiter.wait(timeout=0.1)
    box.write_text("a/go", "")
    assert waiter.wait(PATIENCE) == 5
    assert int(box.read_text("a/pid")) == waiter.pid
    waiter.kill()
    sleeper.kill()
    assert sleeper.wait() == 137

    box.kill()
    box.kill()
    sleeper.kill()
    with pytest.raises(errors.NotFoundError):
        client.sandbox(box.sandbox_id)


@pytest.mark.long
def test_timeout_is_the_lifetime(snapd, client):
    backend, labels = SandboxBackend(client, memory_mib=256), {"lifetime": "short"}
    with suppress(errors.Error):  # on a busy machine it may have ended already
        backend.create(timeout_s=2, metadata=labels).start_bg("sleep 600")

    def expired():
        lines = snapd.audit_log.read_text().split("\n")[:-1]
        return any(entry["action"] == "ttl" and entry.get("labels") == labels for entry in map(json.loads, lines))

    deadline = time.monotonic() + PATIENCE
    while not expired() or client.sandboxes(labels):
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_bad_settings(client):
    with pytest.raises(ValueError, match="ttl_seconds"):
        SandboxBackend(client, ttl_seconds=5)
    with pytest.raises(ValueError, match="lifetime"):
        SandboxBackend(client).create(timeout_s=0)
    labels = {"home": "impossible"}
    with pytest.raises(errors.ExitError, match="/proc/home"):
        SandboxBackend(client, home="/proc/home", memory_mib=256).create(metadata=labels)
    assert client.sandboxes(labels) == []
