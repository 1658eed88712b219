"""Converts the daemon's errors to the framework's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agents.sandbox.errors import ExecTransportError, WorkspaceStartError

from .. import errors

_TEMPORARY = (errors.DisconnectedError, errors.UnavailableError, errors.LimitError, errors.BusyError)


def details(error: errors.Error, **context: object) -> dict[str, Any]:
    """Returns the arguments that describe our error to one of the framework's. Our code becomes its reason."""
    context = {"reason": error.code, "detail": str(error), **context}
    if isinstance(error, errors.UnsafeArchiveError):
        context |= {"member": error.member, "detail": error.reason}
    return {"context": context, "cause": error, "retryable": isinstance(error, _TEMPORARY)}


def exec_error(error: errors.Error, argv: Sequence[str]) -> ExecTransportError:
    # After a broken connection the command may have run, so it must not be retried automatically.
    ran = isinstance(error, errors.DisconnectedError)
    return ExecTransportError(command=argv, message=str(error), **details(error) | ({"retryable": None} if ran else {}))


def start_error(error: errors.Error, root: Path) -> WorkspaceStartError:
    return WorkspaceStartError(path=root, message=f"snapd cannot start the session: {error}", **details(error))


def exit_code(error: errors.CannotRunError) -> int:
    """Returns what a shell would exit with."""
    return 127 if isinstance(error, errors.CommandNotFoundError) else 126
