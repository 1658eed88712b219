"""The calls that merge, or restore some paths, which workspaces and sandboxes share."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _wire
from ..errors import MergeConflictError
from ..models import Merged
from .connection import AsyncConnection


async def merge(
    api: AsyncConnection,
    route: str,
    source: str,
    prefer: str | None,
    paths: Sequence[str] | None,
    exclude: Sequence[str] | None,
    base: str | None,
    dry_run: bool,
) -> Merged:
    body = {
        "from": source,
        "prefer": prefer,
        "paths": _wire.strings("paths", paths),
        "exclude": _wire.strings("exclude", exclude),
        "base": base,
        "dry_run": dry_run,
    }
    result = _wire.decode(Merged, await api.call("POST", route + "/merge", json=body, kind="bulk"))
    if result.conflicts.count:
        first = result.conflicts.first[0]
        error = MergeConflictError(
            f"nothing was merged, because of conflicts ({result.conflicts.count}); see .result, or prefer a side. "
            f"{first.path!r}: {first.reason}"
        )
        error.result = result
        raise error
    return result


async def restore_paths(api: AsyncConnection, route: str, snapshot: str, paths: Sequence[str]) -> Merged:
    body = {"snapshot": snapshot, "paths": _wire.strings("paths", paths)}
    return _wire.decode(Merged, await api.call("POST", route + "/restore-paths", json=body, kind="bulk"))
