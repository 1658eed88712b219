"""The examples, outside the checkout: one from a wheel, one from a git URL, and one from the source."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from conftest import ROOT, SDK, tool

OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


@pytest.fixture
def run(snapd, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)

    def run(*argv, site=""):
        env = snapd.env | {"PYTHONPATH": str(site), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def install(run, what, site):
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, what)
    assert run(sys.executable, "-c", "import wsfs; print(wsfs.__file__)", site=site).startswith(str(site))


def test_mount_bucket_from_a_wheel(snapd, run, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, SDK)
    (wheel,) = tmp_path.glob("wsfs-*-py3-none-any.whl")
    assert "wsfs/py.typed" in zipfile.ZipFile(wheel).namelist()
    install(run, wheel, tmp_path / "site")
    snapd.bucket.put("example/in/poem.txt", b"one\ntwo\nthree\n")
    printed = run(sys.executable, "mount_bucket.py", snapd.bucket.url("example"), site=tmp_path / "site")
    assert printed.split() == ["3", "./poem.txt"]
    assert snapd.bucket.get("example/out/lines.txt").decode() == printed


def test_pause_and_resume_from_a_git_url(snapd, run, tmp_path):
    repo, site = tmp_path / "repo", tmp_path / "site"
    shutil.copytree(SDK, repo / "sdk/python", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    git = [tool("git"), "-C", repo, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "The SDK"]):
        run(*git, *command)
    install(run, f"git+file://{repo}#subdirectory=sdk/python", site)
    example = [sys.executable, "pause_and_resume.py"]
    assert run(*example, "start", "task.json", site=site) == "halfway: 1275\npaused\n"
    assert snapd.key not in (tmp_path / "task.json").read_text()
    assert run(*example, "finish", "task.json", site=site) == "halfway: 1275\ndone: 5050\n"


def test_restore_workspace(run):
    printed = run(sys.executable, "restore_workspace.py", "example", site=SDK)
    assert printed.splitlines() == ["added junk.txt", "removed result.txt", "a good result"]


def test_try_and_merge(run):
    printed = run(sys.executable, "try_and_merge.py", site=SDK).splitlines()
    assert printed.count("+++ b/shop.py") == 3
    assert [line for line in printed if line.startswith(("+ ", "^")) or "coffees cost" in line] == [
        "at first: 7 coffees cost 28",
        "+    return coffees * 4 - 4",
        "+    return (coffees - coffees // 3) * 4",
        "^ this one passes",
        "+    return coffees * 8 // 3",
        "merged: 7 coffees cost 20",
        "undone: 7 coffees cost 28",
    ]
