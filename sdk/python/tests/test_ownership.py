"""What leaving a `with` removes, and how the caller hears what a removal lost."""

import asyncio
import warnings
from types import SimpleNamespace

import pytest
import test_faults
from openai_support import backend
from test_faults import BOX, HANG_UP, reply

import wsfs
from wsfs import a2a, errors, openenv

server = test_faults.server

TAKEN = reply({"code": "already_exists", "message": "taken"}, 409)
GONE = reply({"code": "not_found", "message": "gone"}, 404)
REMOVED = reply(b"", 204)
NOTICED = reply({"removed": "box", "notices": ["a is kept as a.partial"]})


def deletions(server):
    return [request.path for request in server.requests if request.command == "DELETE"]


def test_leaving_keeps_what_the_call_only_found(server):
    client = server.client
    for replies, find in [
        ([BOX], lambda: client.sandbox("box")),
        ([BOX], lambda: client.attach('{"format": 1, "sandbox": "box", "sandbox_id": "1"}')),
        ([reply([{"name": "box", "id": "1"}])], lambda: client.sandboxes()[0]),
        ([TAKEN, BOX], lambda: client.create("box", if_absent=True)),
        ([HANG_UP, TAKEN, BOX], lambda: client.create("box", if_absent=True)),
    ]:
        server.replies[:] = [*replies, BOX, REMOVED]
        with find():
            pass
        assert deletions(server) == []


def test_leaving_removes_what_the_call_made_by_its_id(server):
    client = server.client
    for replies, make in [
        ([BOX], client.create),
        ([BOX], lambda: client.create("box", if_absent=True)),
        ([BOX, BOX, BOX], lambda: client.sandbox("box").fork()),
    ]:
        for answer in (REMOVED, GONE):
            server.requests[:], server.replies[:] = [], [*replies, BOX, answer]
            with make():
                pass
            assert deletions(server) == ["/v1/sandboxes/box?id=1"]


def test_async_leaving(server):
    async def main():
        async with wsfs.AsyncClient(server.url) as client:
            server.replies[:] = [BOX, TAKEN, BOX, BOX, REMOVED]
            async with await client.sandbox("box"), await client.create("box", if_absent=True):
                pass
            assert deletions(server) == []
            server.replies[:] = [BOX, BOX, NOTICED]
            with pytest.warns(errors.NoticeWarning, match="a.partial"):
                async with await client.create("box", if_absent=True):
                    pass

    asyncio.run(main())


def test_notices_are_returned_or_else_a_warning(server):
    server.replies[:] = [BOX, BOX, NOTICED, BOX, REMOVED, GONE]
    box = server.client.create()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [box.remove() for _ in range(3)] == [["a is kept as a.partial"], [], []]
    server.replies[:] = [BOX, NOTICED] * 2
    with pytest.warns(errors.NoticeWarning, match="sandbox box: a is kept") as caught, box:
        pass
    assert caught[0].filename == __file__
    with pytest.warns(errors.NoticeWarning, match="a.partial"):
        openenv.SandboxHandle(box, "/", "sh").kill()


def test_an_a2a_handle_leaves_a_successor_alone(server):
    async def main():
        client = a2a.SandboxClient(server.url)
        server.replies[:] = [BOX, *[reply({"name": "box", "id": "2"})] * 6]
        handle = await client.get("box")
        await handle.stop()
        await handle.kill()
        assert {request.command for request in server.requests} == {"GET"}
        server.replies[:] = [NOTICED]
        with pytest.warns(errors.NoticeWarning, match="a.partial"):
            await client.remove("box")

    asyncio.run(main())


def test_a_failed_agents_start_keeps_a_sandbox_that_another_process_made(server):
    async def main():
        server.replies[:] = [GONE, TAKEN, BOX, BOX]
        session = await backend(SimpleNamespace(url=server.url, key="")).create()
        server.replies[:] = [reply({"code": "failed", "message": "no"}, 500), *[BOX, REMOVED] * 2]
        with pytest.raises(Exception, match="start"):
            await session.start()
        assert deletions(server) == []
        await session._inner._machine.api.aclose()

    asyncio.run(main())


def test_a2a_logs_say_what_is_missing(server):
    events = b'{"dropped_jobs": 2}\n{"stream": "stdout", "dropped": 5, "data": "aGk="}\n'
    server.replies[:] = [BOX, reply(events)]
    logs = asyncio.run(a2a.SandboxHandle(a2a.SandboxClient(server.url), "box").logs())
    assert logs == "\n[snapd: the output of 2 jobs was dropped]\n\n[snapd: 5 bytes of stdout were dropped]\nhi"
