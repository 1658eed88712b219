#!/usr/bin/env bash
# The record of how this directory was made; see ../README.md.
set -euo pipefail
[ $$ = 1 ] || exec unshare --uts --pid --fork --mount-proc --kill-child bash "$0" "$@"
mkdir "$1"
out=$(realpath "$1")
umask 022

hostname fixture
mount -t tmpfs none /mnt
cd /mnt
export WSFS_STORE=$out/store WSFS_STATE_DIR=$PWD/state

# A file whose first chunk is then changed in a few pages.
wsfs mount work mnt
head -c 128K /dev/urandom >mnt/large
truncate -s 2M mnt/large
# Also both kinds of ACL, and an overlay's whiteout.
mkdir mnt/shared
setfacl -m u:5:rw mnt/large
setfacl -dm g:6:rx mnt/shared
mknod mnt/whiteout c 0 0
wsfs snapshot work plain
for page in 3 4 20; do
  printf changed | dd of=mnt/large bs=1 seek=$((page * 4096 + 10)) conv=notrunc status=none
done
sha256sum <mnt/large >"$out/large.sha256"
wsfs unmount mnt

# In a store of its own, a writer that dies after a series of syncs.
mkfifo mounted
wsfs mount synced mnt --foreground --json --store "$out/synced" >mounted &
head -n 1 mounted
seq 10000 | dd of=mnt/numbers bs=4K iflag=fullblock oflag=dsync status=none
kill -9 $!
wait $! || :
umount mnt

# In a third, the small packs of two writers, which the collector has gathered.
for writer in a b; do
  wsfs mount gathered mnt --store "$out/gathered"
  for n in $(seq 10); do
    echo "$writer$n" >"mnt/$writer$n"
    wsfs snapshot gathered "$writer$n" --store "$out/gathered"
  done
  wsfs unmount mnt --store "$out/gathered"
done
wsfs gc --grace 0 --store "$out/gathered"

# In a fourth, two forks that have outlived their source. One was merged into the other in part.
(
  export WSFS_STORE=$out/merged
  put() { echo "$3" >"$2" && tar -c "$2" | wsfs hydrate "$1" - --merge; }
  put origin a 0
  wsfs fork origin from
  wsfs fork origin into
  put from a 1
  put from b 1
  wsfs merge from into --path a
  put from a 2
  wsfs rm origin
  wsfs gc --grace 0
)

# A sandbox and its checkpoints. They are small because the image has no program, and
# because nothing has saved memory or has a modules disk.
cp -r "${SNAPD_GUEST_DIR:-$HOME/.cache/wsfs/guest}" guest
rm -f guest/kernel/modules.ext4
export SNAPD_GUEST_DIR=$PWD/guest SNAPD_SECRET_KEYS=the-key-of-the-fixture-is-no-secret
echo 'ports: {domain: localhost}' >policy.yaml
mkdir -p image/etc
echo 'from the image' >image/etc/motd
tar -C image -cf layer.tar etc
printf '{"os":"linux","architecture":"amd64","rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
  "$(sha256sum <layer.tar | cut -c-64)" >config.json
echo '[{"Config":"config.json","RepoTags":["fixture.invalid/tiny:2"],"Layers":["layer.tar"]}]' >manifest.json
mkfifo ready
snapd serve --json --listen 127.0.0.1:0 --driver qemu --accel tcg --config policy.yaml >ready &
SNAPD_URL=$(head -n 1 ready | cut -d '"' -f 4)
export SNAPD_URL
tar -c manifest.json config.json layer.tar | snapd image load -
echo plain-value | snapd secret set plain --as PLAIN --label purpose=fixture
echo bound-value | snapd secret set BOUND --host bound.invalid
snapd create box --image fixture.invalid/tiny:2 --cold --memory 256 --disk 64M --workspace work \
  --label purpose=fixture --checkpoint-every 24h --recover --secret plain --secret BOUND --env VAR=env-value
snapd exec box -- /missing || [ $? = 127 ] # it still makes the certificate authority
snapd expose box 80
snapd expose box --all --token-header Traffic-Token
write_notes() { for path in /note /workspace/note; do echo "$1" | snapd cp - "box:$path"; done; }
write_notes saved
snapd checkpoint create box saved --cold --label purpose=fixture
write_notes later
snapd stop box
snapd rollback box saved
snapd update box --ttl 1000h --on-ttl pause --auto-resume never --memory 320 --disk 128M --add-egress 192.0.2.0/24

# What E2B's calls store: a stopped sandbox with a volume and a header rule, and a build that has failed.
e2b() { curl -sS --fail-with-body --noproxy '*' -X "$1" "$SNAPD_URL$2" "${@:3}"; }
field() { grep -o "\"$1\":\"[^\"]*" | cut -d '"' -f 4; }
e2b POST /volumes -d '{"name": "volume"}'
id=$(e2b POST /sandboxes -d '{"templateID": "fixture.invalid/tiny:2", "memoryMB": 256, "metadata": {"purpose": "e2b"},
  "volumeMounts": [{"name": "volume", "path": "/data"}], "autoPause": true, "autoResume": {"enabled": true},
  "network": {"rules": {"rule.invalid": [{"transform": {"headers": {"X-Key": "text ${e2b.secrets.plain}"}}}]}}}' | field sandboxID)
e2b POST "/files?path=/data/note" -H "E2b-Sandbox-Id: $id" -H 'Content-Type: application/octet-stream' -d 'in the volume'
snapd stop "$id"
snapd checkpoint list --json | grep -o 'template-[0-9a-f]*' | sort -u | xargs snapd checkpoint rm
build=$(e2b POST /v3/templates -d '{"name": "app:v1"}' | field buildID)
upload=$(e2b GET /templates/app/files/1 | field url)
e2b PUT "${upload#"$SNAPD_URL"}" --data-binary @layer.tar
e2b POST "/v2/templates/app/builds/$build" -d '{"fromImage": "No Image"}'
until [ "$(e2b GET "/templates/app/builds/$build/status" | field status)" = error ]; do sleep 0.1; done

snapd image rm fixture.invalid/tiny:2
kill %%
wait

wsfs gc --grace 0
find "$out" -type d -empty -delete
