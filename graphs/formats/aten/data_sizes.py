"""Keeps in a graph the nodes that find a number in a tensor's data, so that what PyTorch assumes of it can be checked.

After `torch.arange(n) + x`, PyTorch takes n to be the length of x. It then uses that length wherever n was used, and
drops the node that found n. A call with another n would get a wrong answer, with nothing left to notice it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.fx import Graph, Node

from lahar.graphs.formats.aten.registry import aten


def measures_data(node: Node) -> bool:
    """Whether a node's number, or its shape, depends on the elements of its operands."""
    if node.target is aten.index.Tensor:
        return any(x is not None and x.meta["val"].dtype in (torch.bool, torch.uint8) for x in node.args[1])
    return any(
        x in (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape) for x in getattr(node.target, "tags", ())
    )


@contextmanager
def measurements_kept() -> Iterator[None]:
    """Stops PyTorch's passes from erasing such a node, as dead or as a duplicate. A float sets no size, and may go."""
    erase = Graph.erase_node

    def erase_unless_it_measures(self: Graph, to_erase: Node) -> None:
        if isinstance(to_erase.meta.get("val"), float | torch.SymFloat | None) or not measures_data(to_erase):
            erase(self, to_erase)

    Graph.erase_node = erase_unless_it_measures
    try:
        yield
    finally:
        Graph.erase_node = erase
