"""A short run of each soak passes, and fails once something has been broken on purpose."""

import re
from importlib import import_module

import pytest

from lahar.text._prefix_cache import _Entry
from tests.soak import runs, states
from tests.soak.trial import Trial

ANSWERS = {"modules": 200, "chats": 12, "served_chats": 12}


def soak(name):
    import_module(f"tests.soak.{name}").soak(trial := Trial(ANSWERS[name], fault_rate=0.01))
    return trial.counts


@pytest.mark.no_device
def test_mixed_runs_give_no_wrong_answer_and_leave_nothing():
    runs.soak(trial := Trial(1000))
    assert trial.counts["right"] >= 1000 > 10 * trial.counts["OutOfMemoryError"]
    assert trial.counts["cancelled"] > 0


@pytest.mark.slow
def test_states_give_no_wrong_answer_and_leave_nothing():
    states.soak(trial := Trial(300, fault_rate=0), budget=600 << 10)
    assert all(trial.counts[outcome] for outcome in ("fork", "reset", "close", "cancelled", "refused"))


@pytest.mark.slow
@pytest.mark.no_device
@pytest.mark.parametrize("name", ANSWERS)
def test_modules_and_chats_give_no_wrong_answer_and_leave_nothing(name):
    assert soak(name)["injected"]


def one_token_too_many(entry, tokens, shared_with=_Entry.shared_with):
    return min(shared_with(entry, tokens) + 1, len(entry.tokens), len(tokens))


@pytest.mark.slow
@pytest.mark.no_device
@pytest.mark.parametrize(
    ("name", "target", "broken", "words"),
    [
        ("modules", "_torch.weights.Weight.is_current", lambda *_: True, "not close"),
        ("modules", "_torch.parts.release", [].append, "the modules are gone"),
        ("chats", "text._prefix_cache._Entry.shared_with", one_token_too_many, "is not"),
        ("served_chats", "text._reply.Reply.__exit__", lambda reply, *_, kept=[]: kept.append(reply), "fit|TooSlow"),
    ],
    ids=["a change is missed", "a model is kept", "a prefix is too long", "a state is kept"],
)
def test_a_soak_fails_if(name, target, broken, words, monkeypatch):
    monkeypatch.setattr(f"lahar.{target}", broken)
    with pytest.raises((AssertionError, ExceptionGroup)) as caught:
        soak(name)
    assert re.search(words, repr(caught.value))
