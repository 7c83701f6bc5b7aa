"""Decides where each tensor of a program is placed: in the arena, in a device tensor, or in the place of another."""

from collections.abc import Mapping

from lahar.graphs.errors import InputError
from lahar.graphs.ir.primitives import Input, OutputShard
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.graphs.passes.program import Program
from lahar.scheduler.planning import costs
from lahar.scheduler.planning.arena import Lifetime, Packer, peak_bytes
from lahar.scheduler.planning.plan import DeviceBindings, Placement, TensorTooLargeError
from lahar.scheduler.planning.schedule import Schedule
from lahar.workers.commands import Region


class Placer:
    """Places one program's tensors for each of its plans. It keeps its packers, since finding overlaps is slow."""

    def __init__(self, program: Program, schedule: Schedule, target: Target) -> None:
        self._program, self._schedule, self._target = program, schedule, target
        self.stored_outputs = dict(zip(program.trace.outputs, program.results, strict=False))
        """The stored value behind each output."""
        self._scratch = {} if target.runs_kernels else {step: costs.scratch(step) for step in schedule.steps}
        self._packers: dict[frozenset[Value], Packer] = {}

    def place(
        self, sizes: Sizes, padded_bytes: Mapping[Value, int], weights: Mapping[Value, Region], bindings: DeviceBindings
    ) -> Placement:
        """Returns the region of every value. `padded_bytes` has the aligned size of each tensor that has a lifetime."""
        trace, most = self._program.trace, self._target.allocation_bytes
        fed = {trace.inputs[name]: number for name, number in bindings.feeds}
        pools = trace.pooling.pools if trace.pooling else {}
        fed |= {x: number for number, x in enumerate(pools.values())}
        written = self._written(bindings) | {x: number for number, x in enumerate(pools) if x in trace.outputs}
        tensor_of, roots = self._share(fed, {self.stored_outputs[name]: number for name, number in written.items()})

        scratch = {step: self._target.room_for(sizes(size)) for step, size in self._scratch.items()}
        packed = [0 if x in tensor_of or x in roots else room for x, room in padded_bytes.items()] + list(
            scratch.values()
        )
        packer = self._packer(roots)
        offsets = packer.pack(packed, most)
        spans = [Region(("arena", at // most), at % most, size) for at, size in zip(offsets, packed, strict=True)]

        regions = dict(zip(padded_bytes, spans, strict=False))
        regions |= {
            x: Region(("tensor", number), 0, padded_bytes[x]) for x, number in tensor_of.items() if x in padded_bytes
        }
        regions |= {x: regions[root] for x, root in roots.items()}
        return Placement(
            regions=regions | dict(weights),
            scratch=dict(zip(scratch, spans[len(padded_bytes) :], strict=True)),
            written=written,
            results=self._program.results,
            peak_bytes=peak_bytes(packer.lifetimes, packed),
            unshared_bytes=sum(packed),
        )

    def _written(self, bindings: DeviceBindings) -> dict[str, int]:
        """Returns the number of the device tensor that each output goes to, for the outputs that stay on the device.

        A stage that others follow keeps all its outputs there, except for those that the host must read.
        """
        trace = self._program.trace
        own = trace.outputs.keys() - (trace.pooling.pools if trace.pooling else ())
        kept = sorted(own - trace.cut.read_back) if trace.cut else bindings.keep
        if listed := [name for name in (*kept, *dict(bindings.into)) if name in trace.passed]:
            raise InputError(f"output {listed[0]!r} is a sequence or an optional, so it cannot stay on the device")
        into = {} if trace.cut else {name: number for name, number in bindings.into if name in own}
        if sharded := [name for name in (*kept, *into) if isinstance(self.stored_outputs[name].primitive, OutputShard)]:
            raise TensorTooLargeError(
                f"{sharded[0]!r} would have to stay on the device, as a device tensor or between two stages, but "
                f"those can have at most {self._target.allocation_bytes:,} bytes. Use smaller inputs."
            )
        return into | {name: -number for number, name in enumerate(kept, 1)}

    def _share(self, fed: dict[Value, int], wanted: dict[Value, int]) -> tuple[dict[Value, int], dict[Value, Value]]:
        """Returns two maps: from a value to its device tensor, and from an in-place result to the value it overwrites.

        Kernels use a device tensor in place, unless it is to be written while it is still being read. A feed is
        overwritten only if the caller asked for that very tensor to receive the end of the chain.
        """
        tensor_of = fed | {x: number for x, number in wanted.items() if number not in fed.values()}
        roots: dict[Value, Value] = {}
        for first, *rest in self._schedule.in_place:
            if first in fed:
                shares = wanted.get(rest[-1]) == fed[first] and list(fed.values()).count(fed[first]) == 1
            else:  # An array is uploaded to the arena.
                shares = not (isinstance(first.primitive, Input) and rest[-1] in tensor_of)
            root, *others = [first, *rest] if shares else rest
            roots |= dict.fromkeys(others, root)
            if rest[-1] in tensor_of:
                tensor_of[root] = tensor_of[rest[-1]]
        return tensor_of, roots

    def _packer(self, roots: Mapping[Value, Value]) -> Packer:
        if (key := frozenset(roots)) not in self._packers:
            lifetimes = dict(self._schedule.lifetimes)
            for x, root in roots.items():
                lifetimes[root] = Lifetime(lifetimes[root].first, max(lifetimes[root].last, lifetimes[x].last))
            scratch = [Lifetime(place, place) for place in range(len(self._scratch))]
            self._packers[key] = Packer([*lifetimes.values(), *scratch])
        return self._packers[key]
