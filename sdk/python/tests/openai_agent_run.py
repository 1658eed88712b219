"""One run of a SandboxAgent with a scripted model, in a process of its own.

Usage: openai_agent_run.py first|second STATE_FILE, with SNAPD_URL and SNAPD_API_KEY set.
The first run stops for an approval, and the second continues from the file. Each prints the
tools' results as JSON.
"""

from __future__ import annotations

import asyncio
import json
import re
import sys
from pathlib import Path
from typing import Any

from agents import RunConfig, Runner, RunState, function_tool
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Filesystem, Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from wsfs.openai_agents import SnapdSandboxClient, SnapdSandboxClientOptions, SnapdSnapshotSpec

PATCH = """*** Begin Patch
*** Update File: plan.txt
@@
-draft
+final
*** Add File: src/new.txt
+added
*** End Patch
"""

# Its variable is only in memory, so what it prints proves that it is the same process.
WAITER = 'n=$((6 * 7)); tty; read word; echo "$word $n"; cat plan.txt src/new.txt'


@function_tool(needs_approval=True)
def go_on() -> str:
    """Asks whether to go on."""
    return "approved"


def first_steps() -> list[Any]:
    patch = ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="patch", input=PATCH)
    start = {"cmd": WAITER, "tty": True, "yield_time_ms": 500}
    return [
        [patch],
        [function_call("exec_command", start, call_id="start")],
        [function_call("go_on", {}, call_id="ask")],
    ]


def second_steps(saved: str) -> list[Any]:
    found = re.search(r"session ID (\d+)", saved)
    assert found, saved
    typed = {"session_id": int(found[1]), "chars": "answer\n", "yield_time_ms": 30_000}
    return [[function_call("write_stdin", typed, call_id="type")], [assistant_message("done")]]


async def main(which: str, file: Path) -> None:
    first = which == "first"
    model = ScriptedModel(first_steps() if first else second_steps(file.read_text()))
    agent = SandboxAgent(
        name="editor",
        model=model,
        tools=[go_on],
        capabilities=[Filesystem(), Shell()],
        default_manifest=Manifest(entries={"plan.txt": File(content=b"draft\n")}),
    )
    options = SnapdSandboxClientOptions(image="busybox:host", memory_mib=256, pause_on_exit=True)
    sandbox = SandboxRunConfig(client=SnapdSandboxClient(), options=options, snapshot=SnapdSnapshotSpec())
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    if first:
        result = await Runner.run(agent, "go", run_config=config)
        file.write_text(json.dumps(result.to_state().to_json()))
    else:
        state = await RunState.from_json(agent, json.loads(file.read_text()))
        state.approve(state.get_interruptions()[0])
        result = await Runner.run(agent, state, run_config=config)
    model.assert_complete()
    items: list[Any] = result.to_input_list()
    outputs = {item["call_id"]: item["output"] for item in items if "output" in item}
    print(json.dumps({**outputs, "final": result.final_output}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
