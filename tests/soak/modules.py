"""Compiled modules on several threads. Their weights change between calls, and they are deleted and made anew.

Each has a twin that Lahar never sees. The twin takes the same changes, and gives the right answer in eager mode.
"""

import copy
import gc
import time

import numpy as np
import torch
from torch import nn

import lahar
from lahar._torch.options import ENGINES, Options

THREADS, WIDTH, PLACES = 4, 64, 64
OPTIONS = {"device": "vulkan", "fallback": False, "workers": 2, "memory_limit": 2 << 20}


class Mixer(nn.Module):
    """Its matrices are large enough for a snapshot, and one is used twice. Its other weights are compared."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x, places):
        return self.norm(x + self.down(self.up(x).tanh())) @ self.up.weight.T


class Remembering(nn.Module):
    """It writes some rows of a buffer, as a static KV cache does, and then reads all of them."""

    def __init__(self):
        super().__init__()
        self.key, self.cache = nn.Linear(WIDTH, WIDTH), nn.Buffer(torch.zeros(PLACES, WIDTH))

    def forward(self, x, places):
        self.cache.index_copy_(0, places, self.key(x))
        return x @ self.cache.T


def assign(module, name, values):
    owner, _, attribute = name.rpartition(".")
    is_parameter = name in dict(module.named_parameters())
    setattr(module.get_submodule(owner), attribute, nn.Parameter(values) if is_parameter else values)


def tensor_of(module, name):
    return dict([*module.named_parameters(), *module.named_buffers()])[name]


CHANGES = {
    "in place": lambda module, name, new: tensor_of(module, name).copy_(new),
    "through .data": lambda module, name, new: tensor_of(module, name).data.copy_(new),
    "a new .data": lambda module, name, new: setattr(tensor_of(module, name), "data", new),
    "through NumPy": lambda module, name, new: np.copyto(tensor_of(module, name).detach().numpy(), new.numpy()),
    "through DLPack": lambda module, name, new: torch.from_dlpack(tensor_of(module, name).detach()).copy_(new),
    "load_state_dict": lambda module, name, new: module.load_state_dict({name: new}, strict=False),
    "load and assign": lambda module, name, new: module.load_state_dict({name: new}, strict=False, assign=True),
    "a new tensor": assign,
    "NumPy's memory": lambda module, name, new: assign(module, name, torch.from_numpy(new.numpy().copy())),
    "shared memory": lambda module, name, new: tensor_of(module, name).share_memory_().copy_(new),
}
"""Each gives the named tensor these new contents."""


def compiled(module):
    return torch.compile(module, backend="lahar", fullgraph=True, dynamic=True, options=OPTIONS)


class Subject:
    def __init__(self, kind):
        self.twin = kind().eval()
        self.module = copy.deepcopy(self.twin)
        self.fast, self.aliases = compiled(self.module), {}

    def pick(self, choose):
        return choose.choice([name for name, x in self.twin.state_dict().items() if x.is_floating_point()])

    def change(self, choose):
        """All of a weight or one element of it, in any of the ways, or through an alias that was made earlier."""
        new = tensor_of(self.twin, name := self.pick(choose))
        if choose.random() < 0.5:
            new.uniform_(0.01, 0.2)
        else:
            new.view(-1)[choose.randrange(new.numel())] = choose.uniform(1, 2)
        if name in self.aliases and choose.random() < 0.8:
            self.aliases[name][...] = new.numpy() if isinstance(self.aliases[name], np.ndarray) else new
            return "through an alias"
        self.aliases.pop(name, None)
        CHANGES[way := choose.choice(list(CHANGES))](self.module, name, new.clone())
        return way

    def make_alias(self, choose):
        tensor = tensor_of(self.module, name := self.pick(choose))
        self.aliases[name] = choose.choice([lambda x: x.detach().numpy(), lambda x: x[:], torch.detach])(tensor)

    def call(self, trial, choose):
        """A call that is refused must have written nothing, so the twin does not make it."""
        rows = int(2 ** choose.uniform(1, 6))
        arguments = torch.randn(rows, WIDTH), torch.tensor(choose.sample(range(PLACES), rows))
        try:
            got = self.fast(*arguments)
        except lahar.OutOfMemoryError as error:
            trial.refuse(error)
        else:
            torch.testing.assert_close(got, expected := self.twin(*arguments), rtol=0, atol=1e-4 * expected.abs().max())
            trial.count("right")


def exercise(trial, threads):
    """Every thread has a module of its own, and all of them also call one that never changes."""
    shared, subjects = Subject(Mixer), [Subject([Mixer, Remembering][number % 2]) for number in range(threads)]

    @torch.no_grad()
    def act(number, choose):
        match choose.choices(["call", "call the shared one", "change", "alias", "renew"], [20, 5, 12, 2, 1])[0]:
            case "call":
                subjects[number].call(trial, choose)
            case "call the shared one":
                shared.call(trial, choose)
            case "change":
                trial.count(subjects[number].change(choose))
            case "alias":
                subjects[number].make_alias(choose)
            case "renew":
                torch.testing.assert_close(subjects[number].module.state_dict(), subjects[number].twin.state_dict())
                subjects[number] = Subject(choose.choice([Mixer, Remembering]))
                trial.count("renewed")

    trial.on_threads(act, threads)


def soak(trial, threads=THREADS):
    with trial.watching_the_driver():
        thread = Options(OPTIONS).engine
        try:
            exercise(trial, threads)
            deadline = time.monotonic() + 10
            while (memory := thread.call(thread.engine.memory)).busy:
                assert time.monotonic() < deadline, f"the modules are gone, but the device has {memory}"
                gc.collect()
            assert memory.peak <= OPTIONS["memory_limit"]
        finally:
            torch.compiler.reset()
            del ENGINES[next(key for key in ENGINES if ENGINES[key] is thread)]
            thread.stop()
            thread.join_if_unused()
