"""The client of snapd, which runs microVM sandboxes on workspaces that live in S3.

    with wsfs.Client() as client, client.create(workspace="work") as box:
        print(box.exec("ls -l").stdout.decode())

`AsyncClient` has the same calls. Their results are in `wsfs.models`, and their failures in `wsfs.errors`.
"""

from . import errors, models
from ._async.client import AsyncClient
from ._async.files import AsyncFiles
from ._async.jobs import AsyncJob, AsyncJobStream
from ._async.sandbox import AsyncSandbox
from ._async.tunnel import AsyncTunnel
from ._async.workspace import AsyncWorkspace
from ._sync.client import Client
from ._sync.files import Files
from ._sync.jobs import Job, JobStream
from ._sync.sandbox import Sandbox
from ._sync.tunnel import Tunnel
from ._sync.workspace import Workspace
from .errors import Error
from .models import Mount, Timeouts

__all__ = [
    "AsyncClient",
    "AsyncFiles",
    "AsyncJob",
    "AsyncJobStream",
    "AsyncSandbox",
    "AsyncTunnel",
    "AsyncWorkspace",
    "Client",
    "Error",
    "Files",
    "Job",
    "JobStream",
    "Mount",
    "Sandbox",
    "Timeouts",
    "Tunnel",
    "Workspace",
    "errors",
    "models",
]
