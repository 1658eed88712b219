"""The SDK against a server that fails on purpose, and its parts that need no daemon."""

import asyncio
import json
import random
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import generate
import pytest

import wsfs
from wsfs import _local, _wire, errors

HANG_UP, SILENCE = b"", None


def reply(body, status=200, kind="application/json", missing=0):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"HTTP/1.0 {status} X\r\nContent-Type: {kind}\r\nContent-Length: {len(body) + missing}\r\n\r\n"
    return head.encode() + body


def two_parts(data, end):
    return b"--B0\r\nA: b\r\n\r\n" + data + b"\r\n--B0\r\nA: b\r\n\r\n" + json.dumps(end).encode() + b"\r\n--B0--\r\n"


BOX = reply({"name": "box", "id": "1"})
UNAVAILABLE = reply({"code": "unavailable", "message": "later"}, 503)


@pytest.fixture
def server():
    """Answers each request with the next of its `replies`, and keeps the `requests`."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(self)
            if (answer := server.replies.pop(0)) is SILENCE:
                over.wait()
            else:
                self.wfile.write(answer)

        do_GET = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.replies = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        with wsfs.Client(server.url, retries=2) as server.client:
            yield server
        over.set()
        server.shutdown()


def test_the_blocking_client_is_up_to_date():
    for path, text in generate.generated().items():
        assert path.read_text() == text, "run sdk/python/generate.py"


def test_only_safe_calls_are_repeated(server):
    server.replies += [HANG_UP, UNAVAILABLE, BOX]
    box = server.client.sandbox("box")
    server.replies += [BOX, HANG_UP, reply({"state": "paused"})]
    assert box.pause().state == "paused"
    for call in (lambda: box.exec("true"), lambda: box.spawn("true"), server.client.create):
        for answer, kind in ((HANG_UP, errors.DisconnectedError), (UNAVAILABLE, errors.UnavailableError)):
            server.replies[:] = [answer, BOX]
            with pytest.raises(kind):
                call()
    server.replies[:] = [HANG_UP] * 3 + [BOX]
    with pytest.raises(errors.DisconnectedError) as raised:
        box.refresh()
    assert server.replies == [BOX] and not isinstance(raised.value, TimeoutError)


def test_a_request_that_never_left_is_repeated(monkeypatch):
    waits = []
    monkeypatch.setattr(_local, "sleep", waits.append)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with wsfs.Client(f"http://127.0.0.1:{deaf.getsockname()[1]}") as client:
            with pytest.raises(errors.DisconnectedError, match="snapd serve"):
                client.create()
    assert len(waits) == 3


def test_each_kind_of_call_has_its_time_out(server):
    async def main():
        timeouts = wsfs.Timeouts(call=0.05, state=0.06, transfer=0.07, bulk=0.08)
        async with wsfs.AsyncClient(server.url, timeouts=timeouts) as client:
            calls = (client.health, client.create, lambda: client.workspace("w").read("f"), client.gc)
            for call, seconds in zip(calls, ("0.05 s", "0.06 s", "0.07 s", "0.08 s"), strict=True):
                with pytest.raises(errors.CallTimeoutError, match=seconds):
                    await call()

    server.replies += [SILENCE] * 4
    asyncio.run(main())


def test_a_cut_download_never_passes(server, tmp_path):
    server.replies.append(BOX)
    box, path, kind = server.client.sandbox("box"), tmp_path / "file", "multipart/mixed; boundary=B0"
    path.write_bytes(b"old")
    path.chmod(0o600)
    whole, failed = two_parts(b"new", {}), two_parts(b"ne", {"error": {"code": "wrong_state", "message": "paused"}})
    for answer, error in [
        (reply(whole[:20], kind=kind, missing=5), errors.DisconnectedError),
        (reply(whole[:-6], kind=kind), errors.DisconnectedError),
        (reply(failed, kind=kind), errors.WrongStateError),
    ]:
        server.replies.append(answer)
        with pytest.raises(error):
            box.files.download("f", path)
    server.replies.append(reply(b"ne", missing=1))
    with pytest.raises(errors.DisconnectedError):
        server.client.workspace("w").download("f", path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
    server.replies.append(reply(whole, kind=kind))
    box.files.download("f", path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_stream_without_its_end_is_a_lost_daemon(server):
    server.replies += [BOX, reply(b'{"job": {"id": "j"}}\n{"stream": "stdout", "data": "aGkK"}\n')]
    with server.client.sandbox("box").stream("true") as stream, pytest.raises(errors.DisconnectedError, match="job j"):
        list(stream)


def test_two_parts_in_any_pieces():
    rng = random.Random(1)
    for _ in range(2000):
        data = b"".join(rng.choices([b"\r\n", b"\r", b"--", b"\r\n--B", b"x", b"\r\n\r\n"], k=rng.randrange(12)))
        whole = two_parts(data, {"summary": 1})
        sent = whole if rng.random() < 0.5 else whole[: rng.randrange(len(whole) - 2)]
        parts, size = _wire.TwoParts("multipart/mixed; boundary=B0"), rng.randrange(1, 30)
        got = b"".join(parts.feed(sent[at : at + size]) for at in range(0, len(sent), size))
        if sent is whole:
            assert (got, parts.finish()) == (data, {"summary": 1})
        else:
            with pytest.raises(errors.DisconnectedError):
                parts.finish()


def test_other_servers_and_newer_daemons(server):
    server.replies += [reply(b"<html>"), reply(b"<html>", 404), reply({"code": "new_code", "message": "why"}, 418)]
    for message in ("not snapd's", "not as snapd does", "why"):
        with pytest.raises(wsfs.Error, match=message) as raised:
            server.client.health()
    assert (raised.value.code, raised.value.status) == ("new_code", 418)


def test_settings_come_from_the_environment_but_no_proxy_catches_loopback(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY", "SNAPD_URL"):
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("SNAPD_API_KEY", "hunter2\n")
    server.replies += [BOX, BOX]
    for url in (None, "http://snapd.test"):
        with wsfs.Client(url) as client:
            client.health()
    # A request to a proxy names the whole URL.
    assert [request.path for request in server.requests] == ["/v1/health", "http://snapd.test/v1/health"]
    assert server.requests[0].headers["Authorization"] == "Bearer hunter2"


@pytest.mark.parametrize("url, key", [("http://a:hunter2@h.test", ""), ("hunter2", ""), ("http://h", "hunter2\nx")])
def test_bad_settings_are_refused_unquoted(url, key):
    with pytest.raises(errors.InvalidArgumentError) as raised:
        wsfs.Client(url, key)
    assert "hunter2" not in str(raised.value)


CHANGES = '[{"path":"é]}"}\n, {"path":"b","fields":["mode"]}\n]'.encode()


def test_a_list_may_arrive_in_any_pieces():
    for whole in (CHANGES, b"[]", b" [ ]\n"):
        for size in range(1, len(whole) + 1):
            array = _wire.Array()
            items = [item for at in range(0, len(whole), size) for item in array.feed(whole[at : at + size])]
            array.finish()
            assert items == json.loads(whole)


def test_a_damaged_list_is_parsed_as_json_would_be_or_refused():
    rng = random.Random(1)
    for _ in range(2000):
        data, array = bytearray(CHANGES), _wire.Array()
        data[rng.randrange(len(data))] = rng.choice(b'[]{},:" x')
        cut = rng.randrange(len(data))
        try:
            items = array.feed(bytes(data[:cut])) + array.feed(bytes(data[cut:]))
            array.finish()
        except wsfs.Error:
            continue
        assert items == json.loads(data.decode(errors="replace"))


def test_changes_that_are_cut_short_raise(server):
    server.replies += [reply(CHANGES), reply(b""), reply(b"["), reply(CHANGES[:-1]), reply(CHANGES[:20], missing=9)]
    workspace = server.client.workspace("a")
    assert [change.path for change in workspace.changes("b")] == ["é]}", "b"]
    while server.replies:
        with pytest.raises(errors.DisconnectedError):
            list(workspace.changes("b"))


def test_a_watch_goes_on_from_its_cursor(server):
    def lines(*values, missing=0):
        return reply(b"".join(json.dumps(value).encode() + b"\n" for value in values), missing=missing)

    position, renamed = {"cursor": "1", "type": "position"}, {"cursor": "2", "type": "rename", "from_base64": "/w=="}
    later = {"error": {"code": "unavailable", "message": "later"}}
    server.replies += [BOX, lines(position, missing=1), lines(position, renamed, later)]
    server.replies += [lines({"error": {"code": "not_found", "message": "it was removed"}})]
    got = []
    with pytest.raises(errors.NotFoundError):
        for change in server.client.sandbox("box").watch("src"):
            got.append((change.type, change.from_))
    assert got == [("position", ""), ("rename", "\udcff")]
    assert [r.path.partition("?path=src")[2] for r in server.requests[1:]] == ["", "&cursor=1", "&cursor=2"]

    server.replies += [lines({"cursor": "3", "type": "job-end", "exit_code": 0}), lines(position, missing=1)]
    assert [e.exit_code for e in server.client.events()] == [0]
    with pytest.raises(errors.DisconnectedError):
        list(server.client.events())
