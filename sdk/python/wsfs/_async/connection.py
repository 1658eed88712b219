"""Requests to one daemon, with their time-outs, retries and errors."""

from __future__ import annotations

import itertools
import os
import random
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any, Literal

import httpx

from .. import _local, _wire
from ..errors import CallTimeoutError, DisconnectedError, Error, InvalidArgumentError, UnavailableError
from ..models import Timeouts

DEFAULT_URL = "http://127.0.0.1:5555"
MAX_ERROR_BODY = 64 << 10

Kind = Literal["call", "state", "transfer", "bulk"]


class AsyncConnection:
    def __init__(self, url: str | None, api_key: str | None, timeouts: Timeouts, retries: int) -> None:
        self.url = (url or os.environ.get("SNAPD_URL") or DEFAULT_URL).rstrip("/")
        key = (os.environ.get("SNAPD_API_KEY", "") if api_key is None else api_key).strip()
        # Errors quote neither the key nor the URL, which may contain a password.
        if not re.fullmatch(r"[ -~]*", key):
            raise InvalidArgumentError("the API key must be printable ASCII")
        try:
            parsed = httpx.URL(self.url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or re.search("[@?#]", self.url):
            raise InvalidArgumentError(f"the daemon's URL must look like {DEFAULT_URL}")
        self._timeouts, self._retries = timeouts, retries
        # No limit on connections, so that calls that wait for jobs cannot block other calls.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
        self._http = httpx.AsyncClient(
            headers={"Authorization": "Bearer " + key} if key else None,
            limits=limits,
            # Given a transport, httpx ignores the proxy variables.
            transport=httpx.AsyncHTTPTransport(limits=limits) if _wire.is_loopback(parsed.host) else None,
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def call(self, method: str, path: str, **options: Any) -> Any:
        """Returns a reply's JSON, if it has any. The options are those of `open`."""
        async with self.open(method, path, whole=True, **options) as reply:
            return None if reply.status_code == 204 else _wire.parse(reply.content)

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        json: Mapping[str, Any] | None = None,
        source: _local.AsyncSource | None = None,
        kind: Kind = "call",
        wait: float | None = 0,
        repeatable: bool = False,
        whole: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[httpx.Response]:
        """Yields a successful reply. With `whole`, its body has already been read.

        `wait` is added to the time-out of `kind`; None removes the time-out. A request is retried if it was never
        sent. A GET or a `repeatable` request is also retried if the connection was lost or the daemon was
        unavailable. A request that timed out is never retried.
        """
        limit = getattr(self._timeouts, kind)
        silence = None if limit is None or wait is None else limit + wait
        request = self._http.build_request(
            method,
            f"{self.url}/v1{path}{_wire.query(query or {})}",
            content=_local.async_content(source) if source is not None else None if json is None else _wire.body(json),
            headers=headers or {"Content-Type": "application/octet-stream" if json is None else "application/json"},
            timeout=httpx.Timeout(silence, connect=self._timeouts.connect),
        )
        for attempt in itertools.count():
            try:
                reply = await self._send(request, whole)
                break
            except (DisconnectedError, UnavailableError) as error:
                never_sent = isinstance(error.__cause__, httpx.ConnectError)
                if attempt >= self._retries or not (never_sent or repeatable or method == "GET"):
                    raise
            await _local.async_sleep(min(0.2 * 2**attempt, 5) * random.uniform(0.5, 1))
        async with aclosing(reply):
            yield reply

    async def _send(self, request: httpx.Request, whole: bool) -> httpx.Response:
        with self._translated(request):
            reply = await self._http.send(request, stream=not whole)
        if reply.is_success or reply.status_code == httpx.codes.SWITCHING_PROTOCOLS:
            return reply
        data = b""
        async with aclosing(reply), aclosing(self.pieces(reply)) as pieces:
            async for piece in pieces:
                if len(data := data + piece) > MAX_ERROR_BODY:
                    break
        raise _wire.failure(self.url, reply.status_code, data)

    @contextmanager
    def _translated(self, request: httpx.Request) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise DisconnectedError(f"no answer at {self.url}; is `snapd serve` running? {error!r}") from error
        except httpx.TimeoutException as error:
            seconds = request.extensions["timeout"]["read"]
            raise CallTimeoutError(
                f"snapd was silent for {seconds:g} s on {request.method} {request.url.path}, which may still take "
                "effect; wsfs.Timeouts sets the limit"
            ) from error
        except httpx.RequestError as error:
            raise DisconnectedError(f"lost the connection to snapd at {self.url}: {error!r}") from error

    async def pieces(self, reply: httpx.Response) -> AsyncGenerator[bytes, None]:
        with self._translated(reply.request):
            async for piece in reply.aiter_bytes():
                yield piece

    async def array(self, path: str, query: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        """Yields the items of a JSON array as they arrive, and raises if it is cut short."""
        array = _wire.Array()
        async with self.open("GET", path, query=query, kind="state") as reply:
            async with aclosing(self.pieces(reply)) as pieces:
                async for piece in pieces:
                    for item in array.feed(piece):
                        yield item
        array.finish()

    async def events(self, reply: httpx.Response) -> AsyncGenerator[dict[str, Any], None]:
        """Yields a reply's lines of JSON, and raises any error that one of them reports."""
        partial = b""
        async with aclosing(self.pieces(reply)) as pieces:
            async for piece in pieces:
                *lines, partial = (partial + piece).split(b"\n")
                for line in lines:
                    yield _wire.event(line)
                if len(partial) > _wire.MAX_BUFFERED:
                    raise Error("a line of the reply is too long to be snapd's")
        if partial:
            raise DisconnectedError("the stream was cut short")

    async def download(self, path: str, query: Mapping[str, Any], sink: _local.Sink) -> Any:
        """Copies the first part of a reply to `sink`, and returns the summary that confirms it is complete."""
        with _local.opened(sink) as file:
            async with self.open("GET", path, query={**query, "summary": True}, kind="transfer") as reply:
                parts = _wire.TwoParts(reply.headers.get("Content-Type", ""))
                async with aclosing(self.pieces(reply)) as pieces:
                    async for piece in pieces:
                        if data := parts.feed(piece):
                            file.write(data)
                return parts.finish().get("summary")
