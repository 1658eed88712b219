"""A sandbox's history on a real VM, through the SDK and through the snapd command."""

import json
import subprocess

import pytest
from conftest import PATIENCE

import wsfs


def test_history(client, snapd):
    def command(line, status=0):
        done = subprocess.run(["snapd", *line.split()], env=snapd.env, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == status, done.stderr
        assert "_private" not in done.stdout + done.stderr
        return done.stdout

    with client.create("past", memory_mib=256) as box:
        box.exec("echo 1 > a; echo 1 > b", check=True)
        assert command("snapshot past first --label k=v") == "past@first\n"
        with box.fork("tried") as fork:
            fork.exec("echo 2 > a; echo 2 > c", check=True)
            fork.pause()
            box.exec("echo 3 > a; rm b", check=True)
            assert box.snapshot("second", labels={"k": "v"}).workspace == ""
            assert [s.name for s in box.snapshots(paths=["b"])] == ["first", "second"]
            assert [s["name"] for s in json.loads(command("log past --json"))] == ["created", "first", "second"]
            assert "-1\n+2\n" in command("diff tried --patch --path /workspace/a")
            assert "-3\n+2\n" in command("diff past tried --patch --exclude c")
            assert [c.kind for c in box.changes(since="first", stat=True)] == ["modified", "removed"]

            assert [(s.name, s.info.forked_from) for s in client.sandboxes(forked_from="past")] == [("tried", "past")]
            assert [f.name for f in box.list_at("first")] == ["a", "b"]
            assert (box.read_at("first", "a"), box.read_at(None, "a", limit=1)) == (b"1\n", b"3")
            assert [c.path for c in box.diff(since="first", stat=True, limit=1)] == ["a"]

            assert command("merge tried past", status=1).split()[:2] == ["conflict", "a:"]
            with pytest.raises(wsfs.errors.MergeConflictError):
                box.merge(fork, dry_run=True)
            assert "to undo this, restore past@" in command("merge tried past --prefer from")
            assert fork.refresh().state == "paused"
        assert box.exec("cat *").stdout == b"2\n2\n"

        restored = command("restore past@first --path /workspace/b")
        assert restored.startswith("added  b\nto undo this, restore past@before-restore-")
        assert command("restore past@first --path b") == "past is up to date\n"
        box.restore("second", paths=["a"])
        assert box.exec("cat *").stdout == b"3\n1\n2\n"
        assert command("restore past@created").startswith("restored past@created\n")
        assert box.exec("ls; echo new > d").stdout == b""

        box.checkpoint("past-kept", cold=True)
        box.exec("rm d; mkdir e; echo 1 > e/f", check=True)
        assert "-new\n" in command("diff past@checkpoint:past-kept --patch")
        assert command("restore past@checkpoint:past-kept").startswith("restored past@checkpoint:past-kept\n")
        client.remove_checkpoint("past-kept")
        assert box.exec("ls; cat d").stdout == b"d\nnew\n"

        box.sync()
        assert command("rm past@first") == "past@first is removed\n"
        box.remove_snapshot("second")
        assert [s.name for s in box.snapshots() if s.kind == "user"] == []
