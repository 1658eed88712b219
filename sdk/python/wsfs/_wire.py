"""Turns values into requests, and replies into values. Nothing here does I/O."""

from __future__ import annotations

import base64
import dataclasses
import functools
import ipaddress
import json
import re
import types
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints
from urllib.parse import quote, urlencode

from .errors import DisconnectedError, Error, IncompatibleError, InvalidArgumentError, _reported

T = TypeVar("T")

HANDLE_FORMAT = 1
# Bounds what is held of a stream: an event, or what surrounds the bytes of a download.
MAX_HELD = 64 << 20


def route(*segments: str | int) -> str:
    """Joins path segments, which may hold any text. An empty one must not lead to another route."""
    return "".join("/" + quote(str(s) or " ", safe="", errors="replace").replace(".", "%2E") for s in segments)


def query(values: Mapping[str, Any]) -> str:
    """Leaves out None and False, and repeats the name of a list."""
    given = {k: "true" if v is True else v for k, v in values.items() if v is not None and v is not False}
    return "?" + urlencode(given, doseq=True, errors="surrogateescape") if given else ""


def body(values: Mapping[str, Any]) -> bytes:
    """Leaves out None, and refuses what JSON would change silently."""
    given = {k: v for k, v in values.items() if v is not None}
    try:
        return json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise InvalidArgumentError("text must be UTF-8 and numbers finite; pass other bytes as input") from None


def strings(name: str, values: Sequence[str] | None) -> list[str] | None:
    """Refuses a lone string, which would pass for a list of its characters."""
    if isinstance(values, str):
        raise InvalidArgumentError(f"{name} takes a list of strings, not one string")
    return None if values is None else list(values)


def mapping(values: Mapping[str, str] | None) -> dict[str, str] | None:
    return None if values is None else dict(values)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


def parse(data: bytes | bytearray) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        raise Error("the reply is not snapd's; check the daemon's URL") from None


def event(data: bytes | bytearray) -> dict[str, Any]:
    """Parses a part of a stream, and raises the error that it may hold."""
    value: dict[str, Any] = parse(data)
    if value.get("error"):
        raise _reported(value["error"])
    return value


def failure(url: str, status: int, data: bytes) -> Error:
    try:
        error = _reported(json.loads(data))
    except (ValueError, KeyError, TypeError):
        # A gateway says so when the daemon behind it is gone.
        kind = DisconnectedError if status in (502, 503, 504) else Error
        error = kind(f"{url} answered with status {status}, and not as snapd does")
    error.status = status
    return error


def decode(kind: type[T], value: Any) -> T:
    """Builds a model. Unknown members are ignored, and those left out are zero, as in Go."""
    return cast(T, _decode(kind, value))


_hints = functools.cache(get_type_hints)


def _decode(kind: Any, value: Any) -> Any:
    origin = get_origin(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(get_args(kind)[0], value)
    if origin is list:
        return [_decode(get_args(kind)[0], item) for item in value or ()]
    if kind is bytes:
        return base64.b64decode(value or "")
    if kind is datetime:
        # Python 3.10 reads neither Z nor nanoseconds.
        text = re.sub(r"\.\d+", lambda m: m[0].ljust(7, "0")[:7], value or "0001-01-01T00:00:00Z")
        return datetime.fromisoformat(text.replace("Z", "+00:00"))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _member(hint, value or {}, name.rstrip("_")) for name, hint in _hints(kind).items()})
    return (origin or kind)() if value is None else value


def _member(kind: Any, value: dict[str, Any], name: str) -> Any:
    if exact := value.get(name + "_base64"):
        return base64.b64decode(exact).decode(errors="surrogateescape")
    return _decode(kind, value.get(name))


def notices(removal: Any) -> list[str]:
    """Returns those in the reply to a removal, which has no body if there are none."""
    return decode(list[str], (removal or {}).get("notices"))


def save_handle(**members: str) -> str:
    return json.dumps({"format": HANDLE_FORMAT, **members})


def load_handle(saved: str, *members: str) -> list[str]:
    try:
        handle = json.loads(saved)
        if handle["format"] > HANDLE_FORMAT:
            raise IncompatibleError("the handle was saved by a newer version of wsfs; upgrade this one")
        values = [handle[member] for member in members]
        if all(isinstance(value, str) for value in values):
            return values
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InvalidArgumentError(f"expected the JSON that to_json() returns, with format, {', '.join(members)}")


class TwoParts:
    """Parses a download as it arrives: multipart/mixed, with bytes and then JSON that says how they ended."""

    def __init__(self, content_type: str) -> None:
        _, found, boundary = content_type.partition("boundary=")
        if not found:
            raise Error("the reply is not snapd's; check the daemon's URL")
        self._delimiter = b"\r\n--" + boundary.strip('"').encode()
        self._held = bytearray()
        self._begun = self._ended = False

    def feed(self, data: bytes) -> bytes:
        """Returns what is now known to belong to the first part."""
        self._held += data
        if len(self._held) > MAX_HELD:
            raise Error("a part of the reply is too long to be snapd's")
        if not self._begun and (at := self._held.find(b"\r\n\r\n")) >= 0:
            del self._held[: at + 4]
            self._begun = True
        if not self._begun or self._ended:
            return b""
        at = self._held.find(self._delimiter)
        self._ended = at >= 0
        sure = at if self._ended else max(0, len(self._held) - len(self._delimiter))
        content = bytes(self._held[:sure])
        del self._held[:sure]
        return content

    def finish(self) -> dict[str, Any]:
        """Returns the second part, or raises unless the first was whole."""
        end, closed, _ = self._held.partition(b"\r\n\r\n")[2].partition(self._delimiter + b"--")
        if not (self._ended and closed):
            raise DisconnectedError("the download was cut short")
        return event(end)
