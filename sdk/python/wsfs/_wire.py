"""Turns values into requests, and replies into values. Nothing here does I/O."""

from __future__ import annotations

import base64
import codecs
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
# Bounds what is buffered of a stream: an event, or the framing around the bytes of a download.
MAX_BUFFERED = 64 << 20


def route(*segments: str | int) -> str:
    """Escapes path segments, which may contain any text, and joins them. An empty one selects no other route."""
    return "".join("/" + quote(str(s) or " ", safe="", errors="replace").replace(".", "%2E") for s in segments)


def query(values: Mapping[str, Any]) -> str:
    """Encodes a query. It leaves out None and False, and repeats the name for each item of a list."""
    given = {k: "true" if v is True else v for k, v in values.items() if v is not None and v is not False}
    return "?" + urlencode(given, doseq=True, errors="surrogateescape") if given else ""


def body(values: Mapping[str, Any]) -> bytes:
    """Encodes a JSON body. It leaves out None, and refuses values that JSON would change silently."""
    given = {k: v for k, v in values.items() if v is not None}
    try:
        return json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise InvalidArgumentError("text must be UTF-8 and numbers finite; pass other bytes as input") from None


def strings(name: str, values: Sequence[str] | None) -> list[str] | None:
    """Refuses a single string, which would otherwise be read as a list of its characters."""
    if isinstance(values, str):
        raise InvalidArgumentError(f"{name} takes a list of strings, not one string")
    return None if values is None else list(values)


def mapping(values: Mapping[str, str] | None) -> dict[str, str] | None:
    return None if values is None else dict(values)


def spec(values: Mapping[str, Any]) -> dict[str, Any]:
    """Builds the body of a create, fork or update. It leaves out None and False, which keep a setting as it is."""
    given = {k: v for k, v in values.items() if v is not None and v is not False}
    for name, value in given.items():
        if name in ("read_only_paths", "egress", "secrets") or name.startswith(("add_", "remove_")):
            given[name] = strings(name, value)
        elif name in ("env", "labels"):
            given[name] = mapping(value)
        elif name == "mounts":
            given[name] = [dataclasses.asdict(mount) for mount in value]
    return given


def diff_query(
    paths: Sequence[str] | None, exclude: Sequence[str] | None, patch: bool, stat: bool, limit: int | None
) -> dict[str, Any]:
    lists = {"path": strings("paths", paths), "exclude": strings("exclude", exclude)}
    return {**lists, "patch": patch, "stat": stat, "limit": positive("limit", limit)}


def positive(name: str, value: int | None) -> int | None:
    """Refuses a zero, which the daemon would take for no limit."""
    if value is not None and value < 1:
        raise InvalidArgumentError(f"{name} must be at least 1; None leaves it out")
    return value


def selectors(labels: Mapping[str, str | None] | None) -> list[str]:
    return [key if value is None else f"{key}={value}" for key, value in (labels or {}).items()]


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
    """Parses one message of a stream, and raises the error that it reports, if any."""
    value: dict[str, Any] = parse(data)
    if value.get("error"):
        raise _reported(value["error"])
    return value


def failure(url: str, status: int, data: bytes) -> Error:
    try:
        error = _reported(json.loads(data))
    except (ValueError, KeyError, TypeError):
        # A gateway returns these statuses when the daemon behind it is down.
        kind = DisconnectedError if status in (502, 503, 504) else Error
        error = kind(f"{url} answered with status {status}, and not as snapd does")
    error.status = status
    return error


def decode(kind: type[T], value: Any) -> T:
    """Builds a model. Unknown members are ignored, and missing ones are zero, as in Go."""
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
    """Returns the notices in the reply to a removal, which has no body if there are none."""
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
    """Parses a download as it arrives: multipart/mixed, with the data and then JSON that says if it is complete."""

    def __init__(self, content_type: str) -> None:
        _, found, boundary = content_type.partition("boundary=")
        if not found:
            raise Error("the reply is not snapd's; check the daemon's URL")
        self._delimiter = b"\r\n--" + boundary.strip('"').encode()
        self._buffer = bytearray()
        self._begun = self._ended = False

    def feed(self, data: bytes) -> bytes:
        """Returns what is now known to belong to the first part."""
        self._buffer += data
        if len(self._buffer) > MAX_BUFFERED:
            raise Error("a part of the reply is too long to be snapd's")
        if not self._begun and (at := self._buffer.find(b"\r\n\r\n")) >= 0:
            del self._buffer[: at + 4]
            self._begun = True
        if not self._begun or self._ended:
            return b""
        at = self._buffer.find(self._delimiter)
        self._ended = at >= 0
        sure = at if self._ended else max(0, len(self._buffer) - len(self._delimiter))
        content = bytes(self._buffer[:sure])
        del self._buffer[:sure]
        return content

    def finish(self) -> dict[str, Any]:
        """Returns the second part, or raises if the first was incomplete."""
        end, closed, _ = self._buffer.partition(b"\r\n\r\n")[2].partition(self._delimiter + b"--")
        if not (self._ended and closed):
            raise DisconnectedError("the download was cut short")
        return event(end)


class Array:
    """Parses a JSON array of objects that arrives in pieces."""

    _GAP = re.compile(r"\s*([][,]?)\s*")

    def __init__(self) -> None:
        self._text = ""  # from the end of the last item
        self._before = "["  # what precedes the next item
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._json = json.JSONDecoder()

    def feed(self, piece: bytes) -> list[Any]:
        """Returns the items that a piece completes."""
        text, at, items = self._text + self._utf8.decode(piece), 0, []
        while (gap := self._GAP.match(text, at)) and gap[1] == self._before and text.startswith("{", gap.end()):
            try:
                item, at = self._json.raw_decode(text, gap.end())
            except ValueError:
                break  # the rest of it may follow
            items.append(item)
            self._before = ","
        self._text = text[at:]
        if len(self._text) > MAX_BUFFERED:
            raise Error("an item of the reply is too long to be snapd's")
        return items

    def finish(self) -> None:
        """Raises unless the array has ended."""
        rest = "".join(self._text.split())
        if self._before == "[" and rest[:1] not in ("", "["):
            raise Error("the reply is not snapd's; check the daemon's URL")
        if rest != ("[]" if self._before == "[" else "]"):
            raise DisconnectedError("the list was cut short")
