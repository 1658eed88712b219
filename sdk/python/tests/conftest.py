"""One MinIO, one registry and one daemon for all tests, on loopback.

With --short, the tests that need them are skipped. A test marked `long` runs only if WSFS_TEST_LONG is set.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest

import wsfs

SDK = Path(__file__).resolve().parents[1]
ROOT = SDK.parents[1]
PATIENCE = 120
PR_SET_PDEATHSIG = 1


def is_set(variable):
    return os.environ.get(variable, "") not in ("", "0", "false")


LONG = is_set("WSFS_TEST_LONG")


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="skip the tests that need a VM or MinIO")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only in `make test-long`")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("--short") and "minio" in item.fixturenames:
            item.add_marker(pytest.mark.skip(reason="--short leaves out the tests that need a VM or MinIO"))
        elif item.get_closest_marker("long") and not LONG:
            item.add_marker(pytest.mark.skip(reason="runs only in `make test-long`"))


def tool(name):
    path = shutil.which(name, path=f"{ROOT}/.tools/bin{os.pathsep}{os.environ['PATH']}")
    if path is None:
        give_up = pytest.fail if is_set("CI") else pytest.skip
        give_up(f"{name} is missing; `make test` installs it")
    return path


@contextlib.contextmanager
def running(*argv, **options):
    """Runs a program until the block ends, or this process dies."""
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(argv, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def ending_monitors(state_dir):
    """A context that kills a daemon's VMs when it ends, or when this process dies."""
    script = ROOT / "internal/testenv/end-monitors.sh"
    return subprocess.Popen(["sh", script, state_dir.resolve()], stdin=subprocess.PIPE, start_new_session=True)


@dataclass
class Bucket:
    """The stores lie under the prefixes "store" and "e2b". All other keys are free for tests."""

    name: str
    endpoint: str
    _env: dict = field(repr=False)

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        self._mc("pipe", key, data)

    def get(self, key):
        return self._mc("cat", key)

    def _mc(self, command, key, data=b""):
        argv = [tool("mc"), "--quiet", command, f"minio/{self.name}/{key}"]
        done = subprocess.run(argv, input=data, env=self._env, capture_output=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout


@dataclass
class Snapd:
    url: str
    key: str
    env: dict = field(repr=False)
    """For child processes: it leads to the daemon, the SDK and our programs, and has no keys to the store."""
    audit_log: Path
    bucket: Bucket
    token: str
    """The value of the secret TOKEN."""
    log: Path


def memory_dir():
    """/dev/shm where testenv.PreferMemory would choose it, and else None."""
    with contextlib.suppress(OSError):
        shm = os.statvfs("/dev/shm")
        usable = not shm.f_flag & (os.ST_NOEXEC | os.ST_NODEV) and shm.f_bavail * shm.f_bsize >= 8 << 30
        if usable and not os.environ.get("TMPDIR"):
            return "/dev/shm"
    return None


@pytest.fixture(scope="session")
def scratch():
    # Not pytest's own directory, whose path leaves too little room for those of sockets.
    with tempfile.TemporaryDirectory(prefix="wsfs-", dir=memory_dir(), ignore_cleanup_errors=True) as path:
        yield Path(path)


@pytest.fixture(scope="session")
def programs(scratch):
    """The directory of our programs. They are built as internal/testenv builds them, so Go links each only once."""
    (scratch / "bin").mkdir()
    for package in ["./cmd/wsfs", "./cmd/snapd", "./cmd/snapd-guest", "./internal/testenv/registry/serve"]:
        argv = [tool("go"), "run", "-buildvcs=false", "-ldflags=-s", "-exec=cp", package, scratch / "bin"]
        subprocess.run(argv, cwd=ROOT, env={**os.environ, "CGO_ENABLED": "0", "PWD": str(ROOT)}, check=True)
    return scratch / "bin"


@pytest.fixture(scope="session")
def registry(programs):
    """The references of the test images: python, and for the long tests node."""
    for name in ("busybox", "node", "git", "curl"):
        tool(name)
    images = ["python", "node"] if LONG else ["python"]
    with running(programs / "serve", *images, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())


@pytest.fixture(scope="session")
def minio(scratch):
    """A bucket, and the variables that lead a daemon to the store in it."""
    user, password = secrets.token_hex(10), secrets.token_hex(20)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    home = {"HOME": str(scratch)}
    env = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, **home}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on", "GOGC": "400"}
    mc_env = {"MC_HOST_minio": f"http://{user}:{password}@{address}", "MC_UPDATE": "off", **home}
    bucket = Bucket("test", f"http://{address}", mc_env)
    with running(tool("minio"), "server", "--quiet", "--address", address, scratch / "minio", env=env) as process:
        deadline = time.monotonic() + PATIENCE
        while True:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(bucket.endpoint + "/minio/health/cluster", trust_env=False, verify=False).is_success:
                    break
            assert process.poll() is None and time.monotonic() < deadline, "MinIO did not start"
            time.sleep(0.1)
        bucket._mc("mb", "")
        yield (
            bucket,
            {
                "WSFS_STORE": bucket.url("store"),
                "AWS_ENDPOINT_URL": bucket.endpoint,
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": password,
                "AWS_REGION": "us-east-1",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            },
        )


@contextlib.contextmanager
def serving(directory, programs, bucket, store, settings):
    """Runs a daemon with its files in a directory."""
    tool("qemu-system-x86_64")
    key, token = secrets.token_hex(16), secrets.token_hex(16)
    audit_log, log, config = directory / "audit.jsonl", directory / "snapd.log", directory / "snapd.yaml"
    common = {
        "audit_log": str(audit_log),
        "secrets": {"TOKEN": {"env": "TOKEN"}},
        "private_networks": ["127.0.0.1"],
        "hosts": {"mirror.test": "127.0.0.1"},
    }
    config.write_text(json.dumps(common | settings))
    env = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "WSFS_", "SNAPD_", "OPENAI_", "MSB_"))}
    env["AWS_EC2_METADATA_DISABLED"] = "true"
    env |= {"SNAPD_API_KEY": key, "PYTHONPATH": str(SDK), "PATH": f"{programs}{os.pathsep}{env['PATH']}"}
    own = {"WSFS_STATE_DIR": str(directory / "state"), "SNAPD_DEFAULT_IMAGE": "busybox:host", "TOKEN": token}
    argv = [programs / "snapd", "serve", "--json", "--listen", "127.0.0.1:0", "--config", config]
    with (
        ending_monitors(directory / "state"),
        log.open("wb") as err,
        running(*argv, env=env | store | own, stdout=subprocess.PIPE, stderr=err) as process,
    ):
        ready = process.stdout.readline()
        assert ready, "snapd did not start: " + log.read_text()
        url = json.loads(ready)["url"]
        yield Snapd(url, key, env | {"SNAPD_URL": url}, audit_log, bucket, token, log)


@pytest.fixture(scope="session")
def snapd(scratch, programs, minio, registry):
    """The daemon. Its default image is busybox:host, and its guests reach the host's loopback as mirror.test."""
    aliases = {"microsandbox/" + name: reference for name, reference in registry.items()}
    settings = {"image_aliases": {"python:3.11-slim": registry["python"], **aliases}}
    with serving(scratch, programs, *minio, settings) as daemon:
        yield daemon


def e2b_variables(url, key):
    """All that keeps E2B's SDKs from their vendor."""
    urls = dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], url)
    return urls | {"E2B_DOMAIN": "localhost", "E2B_API_KEY": key, "E2B_DEBUG": "false"}


@pytest.fixture(scope="session")
def e2b_daemon(scratch, programs, minio):
    """A daemon at which E2B's SDKs point, in this process and under its env.

    It has a policy of its own, since an E2B sandbox asks for the internet, and a template may name any image.
    `base` and `code-interpreter-v1` are one test image, which has Node and plots only in the long tests.
    """
    for name in ("busybox", "node", "git", "curl", "sudo", "ss", "pgrep"):
        tool(name)
    bucket, store = minio
    image = "e2b_code" if LONG else "e2b"
    (scratch / "e2b").mkdir()
    with running(programs / "serve", image, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as images:
        reference = json.loads(images.stdout.readline())[image]
        rules = {"images": [reference], "egress": ["mirror.test:*"], "public_ports": True}
        settings = {
            "image_aliases": dict.fromkeys(["e2bdev/base", "e2bdev/code-interpreter"], reference),
            "ports": {"domain": "localhost"},
            "namespaces": {"default": rules},
        }
        with (
            serving(scratch / "e2b", programs, bucket, store | {"WSFS_STORE": bucket.url("e2b")}, settings) as daemon,
            pytest.MonkeyPatch.context() as patch,
        ):
            for name, value in e2b_variables(daemon.url, "e2b_" + daemon.key).items():
                patch.setenv(name, value)
                daemon.env[name] = value
            yield daemon


@pytest.fixture(scope="session")
def e2b_sandbox(e2b_daemon):
    """A sandbox for all tests that leave it running. It is of the interpreter's class, which extends E2B's own."""
    from e2b_code_interpreter import Sandbox

    with Sandbox.create(timeout=3600, envs={"GREETING": "hello"}, request_timeout=5 * PATIENCE) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def client(snapd):
    with wsfs.Client(snapd.url, snapd.key) as client:
        yield client


@pytest.fixture(scope="session")
def python_image(snapd):
    """The name of an image with Python, bash, GNU tools, curl and git. It leads to the test registry."""
    return "python:3.11-slim"


@pytest.fixture(scope="session", autouse=True)
def no_real_daemon():
    """Keeps a client that was given no URL from the default port, where a real daemon may be, or from a vendor."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNAPD_URL", "none")
        patch.delenv("SNAPD_API_KEY", raising=False)
        for name, value in e2b_variables("none://localhost", "").items():
            patch.setenv(name, value)
        yield
