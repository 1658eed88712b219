"""Builds from a directory."""

import pytest

from wsfs import _context, errors


def test_only_what_is_surely_ignored_stays_at_home():
    ignored = _context.surely_ignored("logs\n!logs/keep\r\n# note\n/.git/\n*.pem\n**/cache\n[ab]\n")
    names = ["logs", ".git", "a.pem", "sub/a.pem", "cache", "sub/cache", "a", "[ab]", "# note", "xgit"]
    assert [name for name in names if ignored.fullmatch(name)] == [".git", "a.pem", "cache", "sub/cache"]


def test_build(client, tmp_path):
    dockerfile = "FROM busybox:host\r\nARG WORD\r\nCOPY . /all\r\nRUN echo $WORD $(ls /all) $(cat /all/link)\r\n"
    (tmp_path / "Dockerfile").write_text(dockerfile, encoding="utf-16")
    (tmp_path / ".dockerignore").write_text("[k]ey\nDockerfile")
    (tmp_path / "key").write_text("private")
    (tmp_path / "note").write_text("kept")
    (tmp_path / "link").symlink_to("note")
    events = []
    made = client.build("built", tmp_path, build_args={"WORD": "hi"}, cold=True, memory_mib=256, progress=events.append)
    try:
        assert (made.name, made.cold) == ("built", True)
        assert [event.line for event in events if event.step] == [1, 3, 4]
        assert b"".join(event.data for event in events) == b"hi link note kept\n"
        with pytest.raises(errors.AlreadyExistsError):
            client.build("built", tmp_path)
    finally:
        for checkpoint in client.checkpoints():
            if checkpoint.name == "built" or checkpoint.kind == "step":
                client.remove_checkpoint(checkpoint.name)
