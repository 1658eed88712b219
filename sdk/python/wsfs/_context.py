"""The local files of a build."""

from __future__ import annotations

import codecs
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from ._local import PIECE
from .errors import InvalidArgumentError


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 with a byte order mark."""
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None


def read_ignore(directory: Path, dockerfile: Path) -> str:
    for path in (Path(f"{dockerfile}.dockerignore"), directory / ".dockerignore"):
        if path.exists():
            return read_text(path) + "\n"  # an empty file counts too
    return ""


def surely_ignored(ignore: str) -> re.Pattern[str]:
    """Matches paths that need not be sent. The daemon applies the whole file, so this can leave out the hard cases."""
    patterns: list[str] = []
    for line in re.split(r"[\r\n]", ignore):
        name = line.lstrip("\ufeff").strip()
        if name.startswith("!"):
            patterns.clear()  # it may keep what any earlier line names
        elif name and not line.startswith("#"):
            name = posixpath.normpath(name).lstrip("/")
            rest = name.removeprefix("**/")
            if re.fullmatch(r"[\w .@/*-]+", rest) and "**" not in rest:
                patterns.append(("(.*/)?" if rest != name else "") + re.escape(rest).replace(r"\*", "[^/]*"))
    return re.compile("|".join(patterns))


def body(spec: bytes, directory: Path, ignore: str) -> Iterator[bytes]:
    """Yields the request of a build: the spec on one line, and then a tar archive."""
    yield spec + b"\n"
    yield from _members(directory, "", surely_ignored(ignore))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _members(directory: Path, prefix: str, ignored: re.Pattern[str]) -> Iterator[bytes]:
    for path in sorted(directory.iterdir()):
        member = tarfile.TarInfo(prefix + path.name)
        if ignored.fullmatch(member.name):
            continue
        info = path.lstat()
        member.mode, member.mtime = info.st_mode & 0o1777, int(info.st_mtime)
        if stat.S_ISDIR(info.st_mode):
            member.type = tarfile.DIRTYPE
            yield member.tobuf()
            yield from _members(path, member.name + "/", ignored)
        elif stat.S_ISLNK(info.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
            yield member.tobuf()
        elif stat.S_ISREG(info.st_mode):
            member.size = info.st_size
            yield member.tobuf()
            yield from _data(path, member.size)


def _data(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        left = size
        while left:
            if not (piece := file.read(min(left, PIECE))):
                raise InvalidArgumentError(f"{path} changed while it was read")
            left -= len(piece)
            yield piece
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)
