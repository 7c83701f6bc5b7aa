"""The kernel for a step with no matmul or reduction: elementwise operators, copies, gathers and concatenations.

It walks the result in the order that it is stored, and each workgroup takes one stretch. With 4 lanes (invocations)
of 2 elements each, the lane that computes an element is:

                    workgroup 0         workgroup 1
                  +-----------------+ +-----------------+
    contiguous    | 0 0 1 1 2 2 3 3 | | 0 0 1 1 2 2 3 3 |    a lane's elements are one vector load
    interleaved   | 0 1 2 3 0 1 2 3 | | 0 1 2 3 0 1 2 3 |    a subgroup's elements are one CPU vector
                  +-----------------+ +-----------------+
"""

from lahar.graphs.ir.sizes import ceil_div
from lahar.shaders.codegen.elements import Elements, KernelSpec, unravel
from lahar.shaders.codegen.spread import Spread


def elementwise(spec: KernelSpec, share: Spread) -> Elements:
    """`share` says how a workgroup's stretch of the result is divided among its lanes."""
    layout, vector_width = spec.layouts[spec.step.result], spec.target.vector_width
    elements = Elements(spec, ceil_div(layout.count, share.width), share.lanes)
    # The bound is rounded up to whole vectors, so that the last vector is stored like any other.
    k, padded_count = elements.k, ceil_div(layout.count, vector_width) * vector_width
    elements.write([(unravel(i, layout), {}, k.inside((i, padded_count))) for i in share.indices(k.group, k.lane)])
    return elements
