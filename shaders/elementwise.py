"""The kernel for a step with no product or reduction: straight through the result, in the order it is stored."""

from lahar.graphs.sizes import ceil_div
from lahar.shaders.elements import Elements, Job, unravel
from lahar.shaders.spread import Spread


def elementwise(job: Job, share: Spread) -> Elements:
    layout = job.layouts[job.step.result]
    elements = Elements(job, ceil_div(layout.count, share.width), share.lanes)
    k, room = elements.k, ceil_div(layout.count, job.target.quantum) * job.target.quantum
    elements.write([(unravel(i, layout), {}, k.inside((i, room))) for i in share.indices(k.group, k.lane)])
    return elements
