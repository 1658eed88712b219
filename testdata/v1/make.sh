#!/usr/bin/env bash
# The record of how this directory was made; see ../README.md.
set -euo pipefail
[ $$ = 1 ] || exec unshare --uts --pid --fork --mount-proc --kill-child bash "$0" "$@"
mkdir "$1"
out=$(realpath "$1")
describe=$(realpath "$(dirname "$0")/../describe.sh")
umask 022

# A lease records its holder's host, boot and mount point.
hostname fixture
mount -t tmpfs none /mnt
cd /mnt
echo 00000000-0000-0000-0000-000000000000 >boot_id
mount --bind boot_id /proc/sys/kernel/random/boot_id
export WSFS_STORE=$out/store WSFS_STATE_DIR=$PWD/state
mkdir "$out/expected" "$out/state"
expect() { (cd mnt && bash "$describe") >"$out/expected/$1.txt"; }

# Every kind of file. The garbage shares their pack, which gc then compacts.
wsfs mount work mnt
(
  cd mnt
  head -c 100000 /dev/urandom >garbage
  mkdir -p dir/sub empty-dir many
  echo hello >hello
  : >empty
  head -c 2000 /dev/urandom >plain
  { yes 'a line that compresses' || :; } | head -c 300000 >compressed
  printf start >sparse
  printf middle | dd of=sparse bs=1 seek=1000000 conv=notrunc status=none
  truncate -s 3M sparse
  echo linked >dir/one
  ln dir/one dir/sub/two
  ln -s dir/one relative
  ln -s /no/such/file absolute
  mkfifo fifo
  python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'
  for name in 'a space' $'new\nline' $'not-utf8-\xff' 'é日本' -dash 'back\slash' "$(printf 'n%.0s' {1..255})"; do
    echo odd >"dir/$name"
  done
  echo owned >owned
  chown 1234:5678 owned
  chmod 6755 owned
  chmod 1777 empty-dir
  setfattr -n user.text -v value hello
  setfattr -n 'user.a=b' -v 0x00ff0a hello
  setfattr -n user.empty dir
  touch -d '1960-01-02 03:04:05.123456789 UTC' empty
  touch -d '2200-01-01 UTC' plain
  touch many/file-{300..1} # more than one node of the tree holds
)
wsfs unmount mnt
wsfs mount work mnt
rm mnt/garbage
wsfs snapshot work first --label purpose=fixture
expect work@first
wsfs persist work@first "$out/first.tar.zst"
wsfs gc --grace 0

# History: what a restore replaced, a fork that differs, and a tombstone.
echo replaced >mnt/hello
wsfs restore work@first
echo later >mnt/hello
mv mnt/dir/sub mnt/moved
rm -r mnt/many
expect work
wsfs unmount mnt
wsfs fork work fork
wsfs mount fork mnt
echo forked >mnt/only-here
expect fork
wsfs unmount mnt
wsfs fork work deleted
wsfs rm deleted

# A stopped sandbox. It is small because its image has no program, and because
# --cold makes no template.
mkdir -p image/etc
echo 'from the image' >image/etc/motd
echo 'app:x:1000:1000::/tmp:/bin/sh' >image/etc/passwd
tar -C image -cf layer.tar etc
printf '{"os":"linux","architecture":"amd64","config":{"Env":["FROM_IMAGE=1"]},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
  "$(sha256sum <layer.tar | cut -c-64)" >config.json
echo '[{"Config":"config.json","RepoTags":["fixture.invalid/tiny:1"],"Layers":["layer.tar"]}]' >manifest.json
mkfifo ready
snapd serve --json --listen 127.0.0.1:0 --driver qemu --accel tcg >ready &
SNAPD_URL=$(head -n 1 ready | cut -d '"' -f 4)
export SNAPD_URL
tar -c manifest.json config.json layer.tar | snapd image load -
snapd create box --image fixture.invalid/tiny:1 --cold --memory 256 --disk 64M --user app \
  --env FROM_RECORD=2 --label purpose=fixture --read-only-path locked --ttl 24h
echo 'on the root disk' | snapd cp --user root - box:/note
echo 'in the private workspace' | snapd cp - box:/workspace/note
snapd stop box
kill %%
wait

# Two writers that die. Each leaves one file in its head's log, and one only in
# its journal. The second is then replaced from another host.
for name in crashed replaced; do
  wsfs mount $name $name --foreground --json --state-dir "dead-$name" >ready &
  head -n 1 ready
  echo synced | dd of=$name/synced conv=fsync status=none
  echo journaled >$name/journaled
  kill -9 $!
  wait $! || :
  umount $name
  cp -r "dead-$name/workspaces" "$out/state"
done
wsfs mount replaced mnt --take-over
echo successor >mnt/successor
wsfs unmount mnt
wsfs gc # leaves its list of condemned packs
find "$out" -type d -empty -delete
