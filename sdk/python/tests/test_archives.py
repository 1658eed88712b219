"""The options of persist and hydrate, against a real daemon."""

import tarfile

import pytest

from wsfs import errors


def test_doubtful_archives_and_exclude_files(client, tmp_path):
    workspace = client.workspace("sdk-archives")
    cut = tarfile.TarInfo("a.log").tobuf() + tarfile.TarInfo("keep.log").tobuf()
    with pytest.raises(errors.UnsafeArchiveError, match="allow-unterminated"):
        workspace.hydrate(cut)
    assert workspace.hydrate(cut, allow_unterminated=True).files == 2

    (tmp_path / "ignore").write_bytes("*.log\r\ntypo\r\n".encode("utf-16"))
    summary = workspace.persist(tmp_path / "out.tar", exclude_from=tmp_path / "ignore", exclude=["!keep.log"])
    assert [note.path for note in summary.excluded.first + summary.unmatched.first] == ["a.log", "typo"]

    with pytest.raises(errors.UnsafeArchiveError, match="allow-empty"):
        workspace.hydrate(bytes(10240))
    workspace.hydrate(bytes(10240), allow_empty=True)
    assert list(workspace.list()) == []
    workspace.remove()
