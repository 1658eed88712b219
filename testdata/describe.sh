#!/usr/bin/env bash
# Prints all that a program can see of the tree in the current directory. The
# directory "many" is summed up in one line.
set -euo pipefail
export LC_ALL=C TZ=UTC

entries() {
  find "$@" -printf '%p\t%y %m %U:%G %n ino=%i %TY-%Tm-%Td %TT' \( -type f -printf ' %s' -o -type l -printf ' -> %l' -o -true \) -printf '\0' |
    sort -z | tr '\n\0' '?\n'
}

{
  entries . ! -path './many/*'
  find . -type f ! -path './many/*' -print0 | sort -z | xargs -0r sha256sum -z | tr '\n\0' '?\n'
  find . ! -type l -print0 | sort -z | xargs -0 getfattr --absolute-names --dump --encoding hex | sed '/^$/d'
  # ls -f does not sort, and the order of a listing is stored too.
  [ ! -d many ] || echo "many: $( (entries many; ls -f many) | sha256sum)"
} | cat -v
