"""Creates a manifest's users and groups, in one command that does not need useradd."""

from __future__ import annotations

import re
import shlex

from agents.sandbox import Manifest

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")

# Each function skips what already exists, since a lost sandbox may have been partly set up.
_FUNCTIONS = r"""
set -e
touch /etc/passwd /etc/group
has() { while IFS=: read -r name _; do [ "$name" != "$1" ] || return 0; done < "$2"; return 1; }
unused() {
    awk -F: '{ used[$3] } END { for (n = 1000; n in used; n++); print n }' /etc/passwd /etc/group
}
group() { has "$1" /etc/group || echo "$1:x:$(unused):" >> /etc/group; }
user() {
    ! has "$1" /etc/passwd || return 0
    id=$(unused)
    group "$1"
    gid=$(awk -F: -v name="$1" '$1 == name { print $3; exit }' /etc/group)
    echo "$1:*:$id:$gid::/home/$1:/usr/sbin/nologin" >> /etc/passwd
}
member() {
    all=$(awk -F: -v OFS=: -v group="$1" -v user="$2" '
        $1 == group && !index("," $4 ",", "," user ",") { $4 = $4 ($4 ? "," : "") user } 1
    ' /etc/group)
    printf '%s\n' "$all" > /etc/group
}
"""


def account_script(manifest: Manifest) -> str | None:
    """Returns a script for root's shell, or None if the manifest has no accounts.

    IDs are assigned in the manifest's order, so that a replacement sandbox has the same
    ones as the files of its workspace.
    """
    calls = [["group", group.name] for group in manifest.groups]
    calls += [["user", user.name] for user in manifest.users]
    for group in manifest.groups:
        for user in group.users:
            calls += [["user", user.name], ["member", group.name, user.name]]
    for call in calls:
        if not _NAME.fullmatch(call[-1]):
            raise ValueError(
                f"{call[-1]!r} cannot name a user or group: use up to 32 letters, digits, "
                "'.', '_' or '-', starting with a letter or '_'"
            )
    return _FUNCTIONS + "\n".join(map(shlex.join, calls)) if calls else None
