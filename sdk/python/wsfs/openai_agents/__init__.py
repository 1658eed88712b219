"""A sandbox backend for the OpenAI Agents SDK, which the extra `wsfs[openai-agents]` installs.

    sandbox = SandboxRunConfig(client=SnapdSandboxClient(), snapshot=SnapdSnapshotSpec())
    await Runner.run(agent, task, run_config=RunConfig(sandbox=sandbox))

"The framework" is that SDK. A session is its handle on one of our sandboxes.
"""

from ._client import SnapdSandboxClient
from ._options import SnapdSandboxClientOptions, SnapdSandboxSessionState
from ._snapshot import SnapdSnapshot, SnapdSnapshotSpec

__all__ = [
    "SnapdSandboxClient",
    "SnapdSandboxClientOptions",
    "SnapdSandboxSessionState",
    "SnapdSnapshot",
    "SnapdSnapshotSpec",
]
