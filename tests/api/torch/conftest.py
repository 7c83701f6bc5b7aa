import gc

import pytest
import torch

from lahar._torch.options import ENGINES, Options
from lahar.scheduler.memory import bundles


@pytest.fixture(autouse=True)
def _a_fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def packed(monkeypatch):
    """The bytes of each batch of weights that is uploaded."""
    sizes, pack_into = [], bundles.pack_into

    async def counted(backend, weights, *rest, **options):
        sizes.append(sum(size for _, size in weights.values()))
        await pack_into(backend, weights, *rest, **options)

    monkeypatch.setattr(bundles, "pack_into", counted)
    return sizes


@pytest.fixture
def own_engine():
    """Options that no other test has, and a function that gives their engine's memory."""
    options = {"device": "vulkan", "memory_limit": (1 << 30) + len(ENGINES)}
    thread = Options(options).engine

    def memory():
        gc.collect()
        return thread.call(thread.engine.memory)

    yield options, memory
    thread.stop()
    thread.join_if_unused()
