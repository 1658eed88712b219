"""The exceptions: a class for each code of the REST API, and a few for failures that only the client can detect."""

from __future__ import annotations

import warnings
from typing import Any

from .models import JobInfo, Merged, Result, Transferred


class Error(Exception):
    """The base class. It is also raised for the code `failed`, and for codes that this version does not know."""

    code = "failed"
    status: int | None = None
    """The HTTP status, if the daemon reported the failure."""


class DisconnectedError(Error, ConnectionError):
    """The daemon did not answer, or its reply was cut short. The call may have taken effect."""

    code = "disconnected"


class CallTimeoutError(Error, TimeoutError):
    """The client gave up waiting. The daemon may still be working on the call."""

    code = "call_timeout"


class JobTimeoutError(Error, TimeoutError):
    """A job ran into its time-out, and was killed with all its descendants."""

    code = "job_timeout"
    job: JobInfo
    result: Result | None = None
    """From `exec`, the job with its output so far."""


class ExitError(Error):
    """A command that was run with `check` exited with a status other than 0."""

    code = "exit_status"
    result: Result


class ConflictError(Error):
    """An import or export transferred everything except its conflicts."""

    code = "conflict"
    result: Transferred


class MergeConflictError(Error):
    """A merge changed nothing, because of the conflicts in its result."""

    code = "merge_conflict"
    result: Merged


class InvalidArgumentError(Error, ValueError):
    code = "invalid_argument"


class UnauthorizedError(Error):
    code = "unauthorized"


class ForbiddenError(Error):
    """The daemon's policy denies it."""

    code = "forbidden"


class NotFoundError(Error):
    """There is no such sandbox, job, workspace, snapshot or object. For a guest's file, see NoFileError."""

    code = "not_found"


class ReplacedError(NotFoundError):
    """The handle's sandbox is gone, and another has its name."""

    code = "replaced"


class AlreadyExistsError(Error):
    code = "already_exists"


class BusyError(Error):
    """Another daemon, mount or paused sandbox holds it."""

    code = "busy"


class WrongStateError(Error):
    code = "wrong_state"


class IncompatibleError(Error):
    """A newer format, or a saved VM that the host cannot run."""

    code = "incompatible"


class LimitError(Error):
    code = "limit_reached"


class UnavailableError(Error):
    """The store does not answer, or the daemon is shutting down."""

    code = "unavailable"


class CannotRunError(Error):
    code = "cannot_run"


class CommandNotFoundError(CannotRunError):
    code = "command_not_found"


class StdinClosedError(Error):
    code = "stdin_closed"


class UnsafeArchiveError(Error):
    """An archive was refused, and nothing was changed."""

    code = "unsafe_or_invalid_tar"
    member = ""
    """Not safe to print. Empty if the fault lies with the archive as a whole."""
    reason = ""


class FileError(Error, OSError):
    """The guest's filesystem refused a call. Subclasses also derive from Python's own class for the cause, if any."""


class NoFileError(FileError, FileNotFoundError):
    code = "file_not_found"


class PathExistsError(FileError, FileExistsError):
    code = "file_exists"


class PermissionDeniedError(FileError, PermissionError):
    code = "permission_denied"


class IsDirectoryError(FileError, IsADirectoryError):
    code = "is_a_directory"


class NotDirectoryError(FileError, NotADirectoryError):
    code = "not_a_directory"


class NotEmptyError(FileError):
    code = "directory_not_empty"


class SpecialFileError(FileError):
    code = "not_a_regular_file"


class ReadOnlyError(FileError):
    code = "read_only_filesystem"


class NoSpaceError(FileError):
    code = "no_space"


class NoticeWarning(UserWarning):
    """Something was lost, or kept in another place, by a call that has no result in which to report it."""


def _warn(sandbox: str, notices: list[str]) -> None:
    """Warns of each notice. The warning points at the line that called this function's caller."""
    for notice in notices:
        warnings.warn(f"sandbox {sandbox}: {notice}", NoticeWarning, stacklevel=3)


_BY_CODE = {
    kind.code: kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, Error) and "code" in vars(kind)
}


def _reported(body: dict[str, Any]) -> Error:
    error = _BY_CODE.get(body["code"], Error)(body["message"])
    error.code, error.status = body["code"], body.get("status")
    if isinstance(error, UnsafeArchiveError):
        error.member, error.reason = body.get("member", ""), body.get("reason", "")
    return error
