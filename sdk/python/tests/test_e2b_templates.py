"""E2B's published SDK builds templates and uses volumes, against a real daemon."""

import io

import pytest
from conftest import PATIENCE
from e2b import BuildException, Sandbox, Template, Volume, VolumeException, wait_for_file


@pytest.fixture
def volume(e2b_daemon):
    made = Volume.create("data")
    yield made
    assert Volume.destroy(made.volume_id)


def test_the_home_has_the_images_files(e2b_sandbox):
    assert e2b_sandbox.commands.run("cat .bashrc; stat -c %U .bashrc").stdout == "# from the image\nuser\n"


def test_a_volume_keeps_files(volume):
    volume.make_dir("/a/b", force=True)
    assert volume.write_file("/a/f", io.StringIO("text"), mode=0o600).size == 4
    with pytest.raises(VolumeException):
        volume.write_file("/a/f", "other")
    again = Volume.connect(volume.volume_id)
    assert again.read_file("/a/f") == "text"
    assert [(e.path, e.mode) for e in again.list("/", depth=2)] == [("/a", 0o755), ("/a/b", 0o755), ("/a/f", 0o600)]
    volume.remove("/a")
    assert not volume.exists("/a/f")
    assert volume.volume_id in [v.volume_id for v in Volume.list()]


@pytest.mark.long
def test_a_sandbox_shares_its_volume(volume):
    with Sandbox.create(volume_mounts={"/mnt/data": volume}, request_timeout=5 * PATIENCE) as sandbox:
        volume.write_file("/in", "outside\n")
        script = "cat /mnt/data/in .bashrc; stat -c %U /mnt/data/in; echo inside >/mnt/data/out"
        assert sandbox.commands.run(script).stdout == "outside\n# from the image\nuser\n"
        assert (volume.read_file("/out"), volume.get_info("/out").uid) == ("inside\n", 1000)


@pytest.mark.long
def test_a_built_template_starts_with_its_server_running(e2b_daemon, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a").write_text("copied\n")
    steps = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("src/*", "lib")
        .set_envs({"PATH": "/opt/bin:$PATH", "WORD": "it's"})
        .set_workdir("/app")
        .run_cmd('[[ $PATH == /opt/bin:* ]] && echo "$WORD" | tee ~/by-root /home/user/by-root', user="root")
    )
    logs = []
    served = steps.set_start_cmd("touch up; exec sleep 9999", wait_for_file("up"))
    built = Template.build(served, "app", tags=["v1"], on_build_logs=lambda entry: logs.append(entry.message))
    assert "it's" in logs
    assert Template.assign_tags("app:v1", "default").build_id == built.build_id
    assert Template.get_info("app").names == ["app"]
    assert "app" in [t.template_id for t in Template.list().next_items()]
    assert [b.build_id for b in Template.list_builds("app").next_items()] == [built.build_id]

    with pytest.raises(BuildException, match="exit status 3"):
        Template.build(Template().from_template("app").run_cmd("test -O ~/lib/a && exit 3"), "app")
    with Sandbox.create("app", envs={"MORE": "given"}, request_timeout=5 * PATIENCE) as sandbox:
        script = "echo $WORD $MORE $PWD; pgrep -cx sleep; cd; cat lib/a; stat -c %U . .bashrc lib/a by-root /app"
        assert (
            sandbox.commands.run(script).stdout.split() == "it's given /app 1 copied user user user root user".split()
        )
    assert Template.delete("app")
    assert not Template.exists("app")
