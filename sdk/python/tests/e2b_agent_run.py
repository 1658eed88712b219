"""Two runs of a SandboxAgent with a scripted model, on the Agents SDK's own backend for E2B.

It needs the release of e2b that the SDK pins. The second run resumes the sandbox that the first has paused.
It prints the tools' results as JSON.
"""

import asyncio
import json
import os
from importlib.metadata import version

from agents import RunConfig, Runner
from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Filesystem, Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call
from e2b import AsyncSandbox
from openai.types.responses import ResponseCustomToolCall

PATCH = "*** Begin Patch\n*** Update File: plan.txt\n@@\n-draft\n+final\n*** End Patch\n"


def command(call_id, script):
    return function_call("exec_command", {"cmd": script, "yield_time_ms": 30_000}, call_id=call_id)


async def run(session, *calls):
    model = ScriptedModel([[call] for call in (*calls, assistant_message("done"))])
    agent = SandboxAgent(name="editor", model=model, capabilities=[Filesystem(), Shell()])
    config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
    async with session:
        result = await Runner.run(agent, "go", run_config=config)
    model.assert_complete()
    return {item["call_id"]: item["output"] for item in result.to_input_list() if "output" in item}


async def main():
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"):
        assert os.environ[name].startswith("http://127.0.0.1:"), "without these variables, e2b calls its vendor"
    assert os.environ["E2B_DOMAIN"] == "localhost"
    client = E2BSandboxClient()
    session = await client.create(
        manifest=Manifest(entries={"plan.txt": File(content=b"draft\n")}),
        options=E2BSandboxClientOptions(sandbox_type="e2b", timeout=3600, pause_on_exit=True, exposed_ports=(8000,)),
    )
    sandbox_id = session.state.sandbox_id
    try:
        patch = ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="patch", input=PATCH)
        result = await run(session, patch, command("show", "echo kept > /tmp/note; cat plan.txt; id -un"))
        result["paused"] = (await AsyncSandbox.get_info(sandbox_id)).state == "paused"
        session = await client.resume(session.state)
        result |= await run(session, command("again", "cat plan.txt /tmp/note"))
        print(json.dumps(result | {"same": session.state.sandbox_id == sandbox_id, "version": version("e2b")}))
    finally:
        await AsyncSandbox.kill(session.state.sandbox_id)


if __name__ == "__main__":
    asyncio.run(main())
