"""A short run of each soak passes, and fails once something has been broken on purpose."""

import re
from importlib import import_module

import pytest

from lahar._torch import parts, weights
from lahar.text import _prefix_cache, _reply
from tests.soak.trial import Trial

pytestmark = [pytest.mark.slow, pytest.mark.no_device]

ANSWERS = {"runs": 300, "states": 100, "modules": 200, "chats": 12, "served_chats": 12}


def soak(name):
    import_module(f"tests.soak.{name}").soak(trial := Trial(ANSWERS[name], fault_rate=0.01))
    return trial.counts


@pytest.mark.parametrize("name", ANSWERS)
def test_a_short_soak_passes(name):
    assert soak(name)["injected"]


def one_token_too_many(entry, tokens, shared_with=_prefix_cache._Entry.shared_with):
    return min(shared_with(entry, tokens) + 1, len(entry.tokens), len(tokens))


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "broken", "words"),
    [
        ("modules", weights.Weight, "is_current", lambda *_: True, "not close"),
        ("modules", parts, "release", [].append, "the modules are gone"),
        ("chats", _prefix_cache._Entry, "shared_with", one_token_too_many, "is not"),
        ("served_chats", _reply.Reply, "__exit__", lambda reply, *_, kept=[]: kept.append(reply), "cannot fit|TooSlow"),
    ],
    ids=["a change is missed", "a model is kept", "a prefix is too long", "a state is kept"],
)
def test_a_soak_fails_if(name, owner, attribute, broken, words, monkeypatch):
    monkeypatch.setattr(owner, attribute, broken)
    with pytest.raises((AssertionError, ExceptionGroup)) as caught:
        soak(name)
    assert re.search(words, repr(caught.value))
