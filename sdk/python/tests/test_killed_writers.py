"""A job that is killed in mid-write on a bucket mount."""

import pytest

import wsfs
from wsfs import errors


def test_a_time_out_leaves_the_object_as_it_was(snapd, client):
    bucket = snapd.bucket
    for name in ("half", "whole"):
        bucket.put("killed/" + name, b"good")
    with client.create(mounts=[wsfs.Mount(bucket.url("killed"), "/mnt/out")], memory_mib=256) as box:
        box.exec("exec 3> /mnt/out/whole; exec echo whole >&3", check=True)
        # No process but dd has the file open, since the close of a duplicate would upload it.
        script = "mkfifo /tmp/in; dd if=/tmp/in of=/mnt/out/half bs=2 & exec 3> /tmp/in; printf ha >&3; "
        job = box.spawn(script + "until grep -q ha /mnt/out/half; do sleep 0.1; done; echo written; sleep 600")
        assert job.read(wait=120).stdout == b"written\n"
        job.kill()
        job.wait(120)
        with pytest.raises(errors.JobTimeoutError):
            box.exec("exec sleep 600 > /mnt/out/whole", timeout=1)
        assert box.exec("cat /mnt/out/half /mnt/out/whole").stdout == b"goodwhole\n"
        (notice,) = box.remove()
    assert (bucket.get("killed/half"), bucket.get("killed/whole")) == (b"good", b"whole\n")
    assert bucket.get("killed/half.partial-" + notice.partition("half.partial-")[2][:8]) == b"ha"
