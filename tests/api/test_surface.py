"""What is public is supported for good. `python -m tests.api.test_surface` rewrites the list, to add to it."""

import dataclasses
import inspect
from enum import Enum
from pathlib import Path

import pytest
import trio
import typer

import lahar
import lahar.ort
import lahar.ray
import lahar.text
from lahar._cli.commands import app
from lahar._server.routes import Routes
from lahar.graphs.operators.registry import OPERATORS
from tests.graphs.samples import scaling

LIST = Path(__file__).with_name("surface.txt")
MADE_BY_LAHAR = (lahar.Engine, lahar.Graph, lahar.Model, lahar.Plan, lahar.Profile, lahar.State, lahar.Tensor)
MADE_BY_LAHAR += (lahar.text.TextModel,)

pytestmark = pytest.mark.no_device


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([x.replace(annotation=x.empty) for x in parameters if x.name != "self"])


def members(name, kind, instance=None):
    """Of a class and, where one is given, of an instance."""
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [key for base in kind.__mro__ if base.__module__.startswith("lahar") for key in vars(base)]
    for key in sorted({*fields, *own, *getattr(instance, "__dict__", ())}):
        if not key.startswith("_"):
            member = getattr(kind, key, None)
            prefix = "async " * inspect.iscoroutinefunction(member)
            yield f"{prefix}{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"


async def samples():
    """One of each thing that a caller is handed, and the server's routes."""
    async with lahar.open_engine("host") as engine:
        model, feeds = await engine.load(scaling()), {"x": [[1.0]]}
        tensor, plan, profile = await engine.upload([1.0]), await model.plan(feeds), await model.profile(feeds)
        memory, builder = engine.memory(), lahar.GraphBuilder()
        things = [engine, model, model.graph, model.graph.inputs["x"], model.stream([]), tensor, engine.scope()]
        things += [plan, plan.steps[0], profile, profile.steps[0], memory, memory.tensors[0]]
        return [*things, builder, builder.input("x", "f4", ())], Routes(engine, None, 1, 1).routes()


def surface():
    things, routes = trio.run(samples)
    for module in (lahar, lahar.ort, lahar.ray, lahar.text):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(thing):
                yield f"{name}{signature(thing)}"
            elif issubclass(thing, Exception):
                yield f"{name}, a {thing.__base__.__name__}"
            else:
                yield name if thing in MADE_BY_LAHAR or issubclass(thing, Enum) else f"{name}{signature(thing)}"
                yield from members(name, thing) if thing not in map(type, things) else ()
    for thing in things:
        yield from members(type(thing).__name__, type(thing), thing)
    program = typer.main.get_command(app)
    inner = {f"cache {name}": command for name, command in program.commands["cache"].commands.items()}
    for name, command in {"": program, **program.commands, **inner}.items():
        yield from (f"lahar {name} {'|'.join(option.opts)}" for option in command.params)
    yield from (f"{' '.join(sorted(route.methods))} {route.path}" for route in routes)
    for (domain, op), (newest, *_) in sorted(OPERATORS.items()):  # The builder takes inputs by these keywords.
        inputs = [x.name for x in newest.signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        yield f"GraphBuilder.{op}({', '.join(inputs)}){f' of {domain}' * bool(domain)}"


def test_the_public_surface_is_the_one_that_is_listed():
    assert list(surface()) == LIST.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
