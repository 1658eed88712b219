"""What a session asks of the daemon when it hydrates. These tests need no VM."""

import io
from pathlib import Path
from types import SimpleNamespace

import pytest

from wsfs.openai_agents._archives import Archives

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(("size", "allowed"), [(10240, True), (10241, False), (1 << 20, False)])
async def test_only_a_small_archive_may_empty_the_workspace(size, allowed):
    seen = {}

    async def hydrate(source, **options):
        seen.update(options, data=b"".join(source))
        return SimpleNamespace(kept_is_workspace=False)

    sandbox = SimpleNamespace(hydrate=hydrate, info=SimpleNamespace(user=""))
    session = SimpleNamespace(_machine=SimpleNamespace(sandbox=sandbox), _workspace_root_path=lambda: Path("/w"))
    await Archives._hydrate(session, io.BytesIO(bytes(size)), merge=False)
    assert (seen["allow_empty"], seen["data"]) == (allowed, bytes(size))
