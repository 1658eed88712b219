"""E2B's published SDKs, against a real daemon."""

import pytest
from e2b import NotFoundException, Sandbox

import wsfs


def test_a_sandbox_has_its_user_and_answers_to_its_id(e2b_daemon, e2b_sandbox):
    assert e2b_sandbox.is_running()
    info = e2b_sandbox.get_info()
    assert (info.template_id, info.state, info.memory_mb) == ("code-interpreter-v1", "running", 512)
    with wsfs.Client(e2b_daemon.url, e2b_daemon.key) as client:
        script = "id -u; echo $HOME $GREETING; stat -c '%U %n' $PWD; sudo -n id -u"
        assert (
            client.sandbox(e2b_sandbox.sandbox_id).exec(script).stdout
            == b"1001\n/home/user hello\nuser /home/user\n0\n"
        )


def test_a_sandbox_that_is_gone(e2b_daemon):
    assert not Sandbox.kill("0123456789abcdef")
    with pytest.raises(NotFoundException):
        Sandbox.get_info("0123456789abcdef")
