"""Mounts a bucket into a VM, and counts the lines of each object under in/ into out/lines.txt.

    python mount_bucket.py s3://BUCKET/PREFIX

The daemon makes the requests to S3, so the VM never sees a key.
"""

import sys

import wsfs

if len(sys.argv) != 2:
    sys.exit(__doc__)
prefix = sys.argv[1].rstrip("/")
mounts = [wsfs.Mount(f"{prefix}/in", "/mnt/in", read_only=True), wsfs.Mount(f"{prefix}/out", "/mnt/out")]

with wsfs.Client() as client, client.create(mounts=mounts, memory_mib=256) as box:
    box.exec("find . -type f -exec wc -l {} + > /mnt/out/lines.txt", cwd="/mnt/in", check=True)
    print(box.files.read("/mnt/out/lines.txt").decode(), end="")
