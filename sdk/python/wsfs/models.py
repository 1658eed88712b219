"""The arguments and results of calls. Members are named as in the REST API, whose /openapi.json describes each.

A file's name that is not UTF-8 has surrogate escapes, as from `os.fsdecode`, and can be passed back as it is.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Timeouts:
    """For each kind of call, the seconds for which the daemon may be silent. None is no limit."""

    connect: float | None = 10
    call: float | None = 120
    """Any call not named below. A call that waits for a job gets this on top of the wait."""
    state: float | None = 900
    """Creating a sandbox, changing its state, and checkpoints, snapshots, forks and restores."""
    transfer: float | None = 1800
    """Between two chunks of a file, an archive or a job's input."""
    bulk: float | None = 7200
    """What the daemon copies by itself: pulls, imports, exports, archives in S3, and garbage collection."""


@dataclass(frozen=True)
class Mount:
    """Shows the objects beneath `source`, s3://BUCKET/PREFIX, as files at `path`. Credentials stay on the host."""

    source: str
    path: str
    read_only: bool = False
    endpoint: str = ""
    profile: str = ""
    region: str = ""
    anonymous: bool = False


@dataclass(frozen=True)
class Limits:
    """Bounds on an archive. None is the daemon's default."""

    max_bytes: int | None = None
    max_members: int | None = None
    max_depth: int | None = None
    max_name_length: int | None = None


@dataclass(frozen=True)
class Health:
    host: str
    draining: bool
    driver: str
    version: str
    accelerator: str
    cpu_model: str
    jailed: bool
    reason: str
    kernel: str
    config_problem: str = ""


@dataclass(frozen=True)
class Platform:
    driver: str
    version: str
    accelerator: str
    cpu: str


@dataclass(frozen=True)
class Hardware:
    memory_mib: int = 0
    cpus: int = 0
    disk_bytes: int = 0


@dataclass(frozen=True)
class SandboxInfo:
    name: str
    id: str
    state: str
    """starting, running, paused, resuming, stopped, lost or removing; in a listing, also unreadable."""
    reason: str
    moving: bool
    """A drain has paused it, and it will resume automatically."""
    host: str
    image: str
    user: str
    workspace: str
    read_only: bool
    workspace_mode: str
    workspace_path: str
    read_only_paths: list[str]
    mounts: list[Mount]
    egress: list[str]
    secrets: list[str]
    problems: list[str]
    platform: Platform
    memory_mib: int
    cpus: int
    disk_bytes: int
    labels: dict[str, str]
    env_names: list[str]
    cold: bool
    notices: list[str]
    """What was lost, or kept in another place. After a change of state, those since the previous change."""
    created: datetime
    changed: datetime
    ran_seconds: float
    idle_pause_seconds: float
    ttl_seconds: float
    expire_paused_seconds: float
    checkpoint_every_seconds: float = 0
    recover: bool = False
    local_disk: bool = False
    track_jobs: bool = False
    from_: str = ""
    """The checkpoint that it was created from."""
    forked_from: str = ""
    """The name of the sandbox that it is a fork of."""
    last_checkpoint: str = ""
    """Where a recovery would go on from."""
    on_ttl: str = ""
    auto_resume: str = ""
    ttl_left_seconds: float = 0
    pending: Hardware = Hardware()
    """What its next boot changes. The rest is 0."""


@dataclass(frozen=True)
class BuildEvent:
    """News of a build. It has one of `step`, `note` and `data`."""

    line: int
    """In the Dockerfile."""
    step: str
    """An instruction as it is written, or --start or --ready. It begins now."""
    cached: bool
    sandbox: str
    note: str
    stream: str
    data: bytes


@dataclass(frozen=True)
class Checkpoint:
    """A sandbox's workspace, root disk and, unless it is cold, memory at one instant."""

    name: str
    id: str
    kind: str
    """user, replaced, periodic, step or template."""
    cold: bool
    sandbox: str
    created: datetime
    labels: dict[str, str]
    problem: str
    """Why it cannot be used."""
    image: str
    user: str
    workspace_path: str
    mounts: list[Mount]
    memory_mib: int
    cpus: int
    disk_bytes: int
    env_names: list[str]
    """A warm start must be given these variables, and `secrets`, again."""
    secrets: list[str]
    platform: Platform


@dataclass(frozen=True)
class Secret:
    """A secret that the namespace's sandboxes may ask for. It never has the value."""

    name: str
    variable: str
    hosts: list[str]
    operator: bool
    """The config file defines it, so it has no ID, version, times, labels or key."""
    id: str
    version: int
    created: datetime | None
    updated: datetime | None
    labels: dict[str, str]
    key_id: str
    problem: str
    """Why the daemon cannot give it to jobs."""
    notices: list[str]


@dataclass(frozen=True)
class SandboxHealth:
    state: str
    healthy: bool
    problem: str


@dataclass(frozen=True)
class SandboxEvent:
    cursor: str
    time: datetime
    type: str
    """state, job-start, job-end, snapshot, restore, merge, checkpoint, rollback, update or denied. Also missed,
    where something may be missing, and position, which has only a cursor."""
    sandbox: str
    sandbox_id: str
    host: str
    state: str
    previous: str
    job: str
    exit_code: int | None
    actor: str
    action: str
    target: str
    reason: str
    skipped: int
    allow_egress: str
    """For a denied connection or look-up, the entry that `add_egress` needs to allow it, if any would."""
    allow_setting: str
    """What the operator must add to the config to allow it, as a line of YAML, if that is in the way."""


@dataclass(frozen=True)
class FileChange:
    cursor: str
    type: str
    """create, write, remove, rename or mode; also missed and position, as in a SandboxEvent."""
    path: str
    from_: str
    dir: bool
    reason: str


@dataclass(frozen=True)
class Stats:
    state: str
    cpu_percent: float
    cpus: int
    memory_bytes: int
    memory_limit_bytes: int
    disk_bytes: int
    disk_limit_bytes: int
    workspace_bytes: int
    tasks: int


@dataclass(frozen=True)
class JobInfo:
    id: str
    command: str
    pid: int
    started: datetime
    done: bool
    exit_code: int
    """Once done; 128 + N after signal N."""
    timed_out: bool
    out_of_memory: bool
    service: bool
    terminal: bool
    stdout_bytes: int
    stderr_bytes: int
    interrupted: bool = field(default=False, kw_only=True)
    """It ended with its VM, and has the exit code 137."""
    changed: bool = field(default=False, kw_only=True)
    """With `track_jobs`: it is done, and the workspace changed while it ran."""
    overlapped: bool = field(default=False, kw_only=True)
    """With `track_jobs`: another job ran at the same time."""
    not_recorded: str = field(default="", kw_only=True)
    """With `track_jobs`: why its changes are not known."""


@dataclass(frozen=True)
class Result(JobInfo):
    """A finished job with its output."""

    stdout: bytes
    stderr: bytes
    truncated: bool


@dataclass(frozen=True)
class Output:
    """A part of a job's output, with the offsets at which the next part begins."""

    job: JobInfo
    stdout: bytes
    stderr: bytes
    stdout_offset: int
    stderr_offset: int
    dropped: int
    end: bool


@dataclass(frozen=True)
class Chunk:
    """A piece of `stream`, stdout or stderr.

    `dropped` counts the bytes just before `offset` that the guest no longer had. In a log, `dropped_jobs` counts
    the finished jobs at this point whose output it has dropped. With either, `data` may be empty.
    """

    job_id: str
    stream: str
    offset: int
    data: bytes
    dropped: int = 0
    dropped_jobs: int = 0


@dataclass(frozen=True)
class FileInfo:
    """A file in a guest. Its names come from the guest, and are not safe to print."""

    name: str
    path: str
    type: str
    """file, directory, symlink, fifo, socket, device, or with `missing_ok` missing."""
    size: int
    mode: int
    uid: int
    gid: int
    mod_time: datetime
    target: str


@dataclass(frozen=True)
class Port:
    guest_port: int
    host: str
    port: int
    tls: bool
    public: bool
    url: str = field(repr=False)
    token: str = field(repr=False)
    query: str = field(repr=False)
    expires: datetime | None
    token_header: str = ""

    def at(self, guest_port: int) -> Port:
        """Returns one port of those that `expose_all` has exposed."""
        if self.guest_port:
            return self
        host, url = (text.replace("PORT", str(guest_port), 1) for text in (self.host, self.url))
        return replace(self, guest_port=guest_port, host=host, url=url)

    @property
    def base_url(self) -> str:
        """Where to send requests with `headers`. Python's resolver may not know a name under localhost in `url`."""
        origin = self.url.partition("/?")[0].rstrip("/")
        return origin.replace(self.host, "localhost") if self.host.endswith(".localhost") else origin

    @property
    def headers(self) -> dict[str, str]:
        """The port's name and token."""
        return {"Host": urlsplit(self.url).netloc} | ({"Snapd-Token": self.token} if self.token else {})


@dataclass(frozen=True)
class Image:
    name: str
    digest: str
    disk_bytes: int
    loaded: bool
    added: datetime


@dataclass(frozen=True)
class WorkspaceInfo:
    name: str
    bytes: int
    inodes: int
    created: datetime
    last_commit: datetime | None
    held_by: str
    origin: str
    recovered: bool


@dataclass(frozen=True)
class Snapshot:
    workspace: str
    name: str
    kind: str
    created: datetime
    labels: dict[str, str]
    bytes: int
    inodes: int


@dataclass(frozen=True)
class Change:
    path: str
    kind: str
    """added, removed, modified or renamed."""
    type: str
    from_: str
    fields: list[str]
    additions: int = 0
    deletions: int = 0
    omitted: str = ""
    """Why a patch does not make all of this change, such as binary or large."""
    patch: str = ""
    """This file's part of the patch. Bytes that are not UTF-8 are surrogate escapes, as in a name."""
    overlapped_with: list[str] = field(default_factory=list)
    """In a job's diff, the jobs that ran at the same time, and may have made this change."""


@dataclass(frozen=True)
class StoredFile:
    """A file in a workspace or a snapshot."""

    name: str
    type: str
    """file, directory, symlink, fifo, socket or device."""
    mode: int
    uid: int
    gid: int
    links: int
    size: int
    modified: datetime
    target: str


@dataclass(frozen=True)
class Note:
    path: str
    reason: str


@dataclass(frozen=True)
class Report:
    """Counts all the files, and lists the first few."""

    count: int
    bytes: int
    first: list[Note]


@dataclass(frozen=True)
class Summary:
    """Describes an archive that was written or read."""

    sha256: str
    archive_bytes: int
    compression: str
    members: int
    files: int
    dirs: int
    symlinks: int
    hard_links: int
    fifos: int
    whiteouts: int
    bytes: int
    excluded: Report
    left_out: Report
    changed: Report
    unmatched: Report
    """The patterns of `exclude` and the paths of `skip` that matched nothing."""


@dataclass(frozen=True)
class Hydrated(Summary):
    created: bool
    kept: str
    """The snapshot, or with `kept_is_workspace` the workspace, that keeps the replaced files."""
    kept_is_workspace: bool


@dataclass(frozen=True)
class Transferred:
    copied: Report
    removed: Report
    newer: Report
    overwritten: Report
    conflicts: Report
    left_out: Report
    changed: Report
    unchanged: int
    created: bool
    kept: str


@dataclass(frozen=True)
class Merged:
    """What a merge, or a restore of some paths, has done. `kept` names the snapshot that undoes it."""

    added: Report
    modified: Report
    renamed: Report
    removed: Report
    conflicts: Report
    settled: Report
    dry_run: bool
    kept: str


@dataclass(frozen=True)
class UsageCategory:
    """One share of a store. Each byte is in exactly one."""

    name: str
    bytes: int


@dataclass(frozen=True)
class PartUsage:
    kind: str
    snapshot: str
    bytes: int
    exclusive_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class OwnerUsage:
    """What a workspace, sandbox, checkpoint, image or template needs. Its parts overlap."""

    kind: str
    name: str
    bytes: int
    exclusive_bytes: int
    shared_bytes: int
    parts: list[PartUsage]


@dataclass(frozen=True)
class StoreUsage:
    total_bytes: int
    categories: list[UsageCategory]
    owners: list[OwnerUsage]
    collectable_bytes: int
    versioning: str
    lifecycle_rule: str
    notes: list[str]


@dataclass(frozen=True)
class Collected:
    dry_run: bool
    deleted: int
    compacted: int
    repacked: int
    freed_bytes: int
    waiting: int
    waiting_bytes: int
    waiting_until: datetime | None
    live_bytes: int
    revoked: list[str]
    versioning: str
    version_bytes: int
    purged_versions: int
    versions_note: str
    lifecycle_rule: str
