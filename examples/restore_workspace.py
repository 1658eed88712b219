"""Undoes a bad run: each run gets a new VM, and the workspace goes back to a snapshot in between.

python restore_workspace.py NEW_WORKSPACE
"""

import sys

import wsfs

if len(sys.argv) != 2:
    sys.exit(__doc__)

with wsfs.Client() as client:
    workspace = client.workspace(sys.argv[1])

    def run(script: str) -> str:
        with client.create(workspace=workspace.name, memory_mib=256) as box:
            return box.exec(script, check=True).stdout.decode()

    run("echo a good result > result.txt")
    workspace.snapshot("good")

    run("rm result.txt; echo oops > junk.txt")
    for change in workspace.at("good").diff(workspace):
        if change.type == "file":
            print(change.kind, change.path)

    workspace.restore("good")
    print(run("cat *.txt"), end="")
