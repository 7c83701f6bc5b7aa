"""The kernel for a step with no product or reduction: straight through the result, in the order it is stored."""

from lahar.graphs.sizes import ceil_div
from lahar.shaders.elements import Elements, Job, unravel
from lahar.shaders.spread import spread


def elementwise(job: Job) -> Elements:
    layout, share = job.layouts[job.step.result], spread(job.target, 8 if len(job.step.members) < 16 else 2)
    elements = Elements(job, ceil_div(layout.count, share.width), share.lanes)
    k, room = elements.k, ceil_div(layout.count, job.target.quantum) * job.target.quantum
    elements.write([(unravel(i, layout), {}, k.inside((i, room))) for i in share.indices(k.group, k.lane)])
    return elements
