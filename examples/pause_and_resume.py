"""Pauses a long task halfway, and resumes it from another process, which may use another daemon on the same store.

python pause_and_resume.py start task.json
python pause_and_resume.py finish task.json
"""

import sys
from pathlib import Path

import wsfs

# The sum so far exists only in the shell's memory.
TASK = """
for n in $(seq 100); do
    sum=$((sum + n))
    if [ $n = 50 ]; then echo "halfway: $sum"; read go_on; fi
done
echo "done: $sum"
"""

if len(sys.argv) != 3 or sys.argv[1] not in ("start", "finish"):
    sys.exit(__doc__)
handle = Path(sys.argv[2])

with wsfs.Client() as client:
    if sys.argv[1] == "start":
        box = client.create(memory_mib=256)
        job = box.spawn(TASK, stdin=True)
        handle.write_text(job.to_json())
        print(job.read(wait=60).stdout.decode(), end="")
        print(box.pause().state)
    else:
        box = client.attach(handle.read_text())
        box.resume()
        job = client.attach_job(handle.read_text())
        job.write(b"\n")
        job.wait()
        print(job.read().stdout.decode(), end="")
        box.remove()
