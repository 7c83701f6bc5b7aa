"""The kernel for a recurrence: one launch for each time, in which an invocation advances one unit of one sequence."""

from lahar.graphs.layout import dense
from lahar.graphs.recurrence import Recurrence
from lahar.graphs.sizes import Size, ceil_div, multiple_of
from lahar.shaders.elements import Elements, Job, unravel
from lahar.shaders.language import Var
from lahar.shaders.spirv import Glsl


def recurrence(job: Job) -> Elements:
    result, primitive, target = job.step.result, job.step.result.primitive, job.target
    assert isinstance(primitive, Recurrence)
    (weights, first, *series), (times, parts, batch, hidden) = result.inputs, result.shape
    lanes = target.subgroup if target.family == "software" else 64
    grid = (times, batch, ceil_div(hidden, lanes))
    elements = Elements(job, times * batch * grid[2], lanes)
    k, layout = elements.k, job.layouts[result]
    k.serial = batch * grid[2]
    time, row, block = (k.bounded(i, n) for i, n in zip(unravel(k.group, dense(grid)), grid, strict=True))
    unit = block * lanes + k.lane

    def before(part: int, which: Size) -> Var:
        earlier = elements.tensors.load(0, layout.position((time - 1, part, row, which)))
        return k.index(time).equals(0).select(elements.read(first, (part, row, which), {}), earlier)

    sums = [k.cell(k.constant(0, result.dtype)) for _ in range(int(weights.shape[0]))]
    unroll = 8 if multiple_of(hidden, 8) else 1
    with k.loop(hidden // unroll) as turn:
        for gate, cell in enumerate(sums):
            total = cell.get()
            for other in (turn * unroll + i for i in range(unroll)):
                total = before(0, other).call(Glsl.Fma, elements.read(weights, (gate, other, unit), {}), total)
            cell.set(total)

    arguments = [cell.get() for cell in sums] + [before(part, unit) for part in range(int(parts))]
    arguments += [elements.read(x, (time, row, unit), {}) for x in series]
    given, inside = dict(zip(primitive.arguments, arguments, strict=True)), k.inside((unit, hidden))
    stores = [
        (layout.position((time, part, row, unit)), elements.read(value, (), given), inside)
        for part, value in enumerate(primitive.cell)
    ]
    elements.tensors.store(stores, padded=False)
    return elements
