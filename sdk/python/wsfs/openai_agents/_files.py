"""A session's files. `ls`, `rm` and `mv` are the framework's, which run those programs."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from agents.sandbox.errors import (
    ExecNonZeroError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
    WorkspaceWriteTypeError,
)
from agents.sandbox.types import User

from .. import errors
from ._base import SessionPart, user_name
from ._errors import details

PIECE = 256 << 10


class Files(SessionPart):
    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return (await self._locate(path, for_write=for_write))[0]

    async def _locate(self, path: Path | str, *, for_write: bool = False) -> tuple[Path, str]:
        """Returns a path that the manifest allows, and the type of what is there, or "unknown"."""
        allowed = self.normalize_path(path, for_write=for_write)
        if allowed == self._workspace_root_path():
            return allowed, "directory"
        try:
            info = await self._machine.sandbox.files.as_user("0").stat(allowed.as_posix(), missing_ok=True)
            if info.path == allowed.as_posix():
                return allowed, info.type
        except errors.FileError:
            pass  # the actual call hits the same error, and reports it
        except errors.Error as error:
            kind = WorkspaceArchiveWriteError if for_write else WorkspaceArchiveReadError
            raise kind(path=allowed, **details(error)) from error
        # Only a path through a symlink needs the framework's script, which is slower.
        return await self._validate_remote_path_access(path, for_write=for_write), "unknown"

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        return await self._download(path, user, None)

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        with await self._download(path, None, max_bytes) as data:
            return bytes(data.read())

    async def _download(self, path: Path, user: str | User | None, length: int | None) -> io.IOBase:
        path, kind = await self._locate(path)
        if kind == "missing" and user is None:
            raise WorkspaceReadNotFoundError(path=path)
        try:
            files = self._machine.sandbox.files.as_user(user_name(user))
            return await spooled(lambda file: files.download(path.as_posix(), file, length=length))
        except errors.NoFileError as error:
            raise WorkspaceReadNotFoundError(path=path, cause=error) from error
        except errors.Error as error:
            raise WorkspaceArchiveReadError(path=path, **details(error)) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        await self._upload(await self._validate_path_access(path, for_write=True), data, user, None)

    async def _write_new_file(
        self, path: Path, data: io.IOBase, *, user: str | User | None = None, owner_only: bool = False
    ) -> None:
        path, kind = await self._locate(path, for_write=True)
        if kind == "unknown":
            taken = (await self.exec("sh", "-c", '[ -e "$0" ] || [ -L "$0" ]', path.as_posix(), shell=False)).ok()
        else:
            taken = kind != "missing"
        if taken:
            raise FileExistsError(path.as_posix())
        await self._upload(path, data, user, 0o600 if owner_only else None)

    async def _upload(self, path: Path, data: io.IOBase, user: str | User | None, mode: int | None) -> None:
        try:
            files = self._machine.sandbox.files.as_user(user_name(user))
            await files.write(path.as_posix(), pieces(data, path), mode=mode)
        except errors.Error as error:
            message = f"cannot write {path.as_posix()}: {error}"
            raise WorkspaceArchiveWriteError(path=path, message=message, **details(error)) from error

    async def mkdir(self, path: Path | str, *, parents: bool = False, user: str | User | None = None) -> None:
        path, kind = await self._locate(path, for_write=True)
        if parents and kind == "directory":
            return
        argv = ["mkdir", *(["-p"] if parents else []), path.as_posix()]
        result = await self.exec(*argv, shell=False, user=user)
        if not result.ok():
            raise ExecNonZeroError(result, command=argv)


def pieces(data: io.IOBase, path: Path) -> Iterator[bytes]:
    """Yields the rest of a stream. Text becomes UTF-8."""
    while (piece := cast(IO[Any], data).read(PIECE)) not in (b"", ""):
        if not isinstance(piece, str | bytes | bytearray):
            raise WorkspaceWriteTypeError(path=path, actual_type=type(piece).__name__)
        yield piece.encode() if isinstance(piece, str) else bytes(piece)


async def spooled(fill: Callable[[IO[bytes]], Awaitable[Any]]) -> io.IOBase:
    """Returns what `fill` writes, in a temporary file, because the guest decides how large it is."""
    file = tempfile.TemporaryFile()
    try:
        await fill(file)
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return cast(io.IOBase, file)
