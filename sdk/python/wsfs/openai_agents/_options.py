"""The options that a caller chooses, and the state that is saved between runs."""

from __future__ import annotations

from typing import Annotated, Literal

from agents.sandbox.session import BaseSandboxClientOptions, SandboxSessionState
from pydantic import BaseModel, ConfigDict, Field

STATE_VERSION = 1

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class SnapdSandboxClientOptions(BaseSandboxClientOptions):
    """Describes a session's sandbox. None means the daemon's default."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["snapd"] = "snapd"
    image: str | None = None
    workspace: str | None = None
    """A workspace that outlives the session, WORKSPACE@SNAPSHOT for a private fork, or
    s3://BUCKET/PREFIX. By default a private, empty one."""
    user: str | None = None
    """The user that owns the workspace, and that calls run as unless they name another."""
    memory_mib: int | None = None
    cpus: int | None = None
    disk_bytes: int | None = None
    egress: tuple[str, ...] | None = None
    """The hosts that the guest may reach; empty is none."""
    secrets: tuple[str, ...] | None = None
    """The names of the secrets that commands get."""
    labels: dict[str, str] = Field(default_factory=dict)
    mount_profiles: dict[str, str] = Field(default_factory=dict)
    """For the bucket of an S3Mount, the credential profile on the daemon's host."""

    pause_on_exit: bool = False
    """Pause the sandbox at the end of a run, with its processes, rather than remove it."""
    idle_pause_s: _Seconds | None = None
    ttl_s: _Seconds | None = None
    expire_paused_s: _Seconds | None = None

    exposed_ports: tuple[Annotated[int, Field(ge=1, le=65535)], ...] = ()
    exposed_port_public: bool = False
    exposed_port_url_ttl_s: _Seconds = 3600

    portable_archives: bool = False
    """Persist only what the framework's other backends accept. A venv does not qualify."""
    exec_timeout_s: _Seconds | None = 300
    """For an `exec` that names no time-out. The model's own commands have none."""


class Process(BaseModel):
    """A command that the model can return to, and how much of its output the model has read."""

    job: str
    tty: bool
    last_used: float
    stdout_offset: int = 0
    stderr_offset: int = 0


class SnapdSandboxSessionState(SandboxSessionState):
    """Finds or rebuilds a session's sandbox. It has neither the daemon's URL nor its key."""

    type: Literal["snapd"] = "snapd"
    version: int = STATE_VERSION
    options: SnapdSandboxClientOptions
    sandbox_name: str
    sandbox_id: str | None = None
    """The ID of the sandbox on which a start last succeeded."""
    workspace: str | None = None
    """The named workspace that the sandbox has, if it has one."""
    processes: dict[int, Process] = Field(default_factory=dict)

    @property
    def on_bucket(self) -> bool:
        """Whether the root is a bucket mount."""
        return (self.options.workspace or "").startswith("s3://")

    @property
    def durable(self) -> bool:
        """Whether the files under the root outlive the sandbox."""
        return self.workspace is not None or self.on_bucket
