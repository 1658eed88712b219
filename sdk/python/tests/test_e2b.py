"""E2B's published SDKs, against a real daemon."""

import json
import subprocess
import uuid
from pathlib import Path

import httpx
import pytest
from conftest import PATIENCE, SDK
from e2b import NotFoundException, Sandbox, SandboxQuery, SandboxState, Secret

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


def test_a_fork_through_its_life(e2b_daemon, e2b_sandbox):
    patient = {"request_timeout": 5 * PATIENCE}
    (fork,) = e2b_sandbox.fork(timeout=3600, **patient)
    with fork:
        secret = Secret.create("Mirror-Key", str(uuid.uuid4()))
        headers = {"Authorization": "Bearer " + Secret.fill(secret)}
        fork.update_network({"allow_out": [], "rules": {"mirror.test": [{"transform": {"headers": headers}}]}})
        network = fork.get_info().network
        assert (network["deny_out"], list(network["rules"])) == (["0.0.0.0/0"], ["mirror.test"])
        fork.commands.run('test -s "$SSL_CERT_FILE" && echo $GREETING > /tmp/page && busybox httpd -p 8000 -h /tmp')
        assert fork.get_metrics()[0].mem_cache > 0

        assert fork.pause(**patient) and not fork.pause()
        paused = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED])).next_items()
        assert fork.sandbox_id in [info.sandbox_id for info in paused]
        fork.connect(timeout=3600, **patient)
        page = httpx.get(
            e2b_daemon.url + "/page", headers={"Host": fork.get_host(8000)}, trust_env=False, timeout=PATIENCE
        )
        assert page.text == "hello\n"
        assert Secret.destroy(secret.secret_id) and not Secret.exists("mirror-key")


@pytest.mark.long
def test_the_e2b_backend_of_the_openai_agents_sdk(e2b_daemon):
    python = SDK.parents[1] / ".tools/python-env-agents-e2b/bin/python"
    assert python.exists(), "run scripts/python-env.sh agents-e2b"
    env = e2b_daemon.env | {"OPENAI_AGENTS_DISABLE_TRACING": "true"}
    argv = [python, Path(__file__).with_name("e2b_agent_run.py")]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert "final\nuser\n" in result["show"] and "final\nkept\n" in result["again"]
    assert (result["version"], result["paused"], result["same"]) == ("2.31.0", True, True)
