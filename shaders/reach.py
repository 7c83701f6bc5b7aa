"""Bounds the elements that a range of workgroups can touch, by interval arithmetic on the kernel's indices.

A tensor larger than the device's binding limit is bound one window at a time, and these bounds place the window.
"""

from lahar.graphs.ir.bucket import Bucket, Interval
from lahar.graphs.ir.sizes import Atom, Symbol, symbols
from lahar.shaders.kernel import Window
from lahar.shaders.spirv.indices import Alias


class _Indices(Bucket):
    """A kernel's indices lie below their extents, unless they are given a narrower range."""

    def atom_bounds(self, atom: Atom) -> Interval:
        if not isinstance(atom, Symbol) or atom.extent is None or atom in self.ranges:
            return super().atom_bounds(atom)
        least, most = self.bounds(atom.extent - 1)
        low, high = self.bounds(atom.index) if isinstance(atom, Alias) else (0, most)
        return min(max(low, 0), least), min(high, most)


def reach(window: Window, bucket: Bucket, wave: int, groups: range, count: int) -> Interval:
    """Bounds the elements of a tensor that some workgroups of one wave touch.

    The bounds are clipped to a tensor of `count` elements, and an index that always falls outside it is ignored.
    """
    launched = dict.fromkeys(symbols(window.wave), (wave, wave)) | {min(symbols(window.group)): (groups[0], groups[-1])}
    bounds = map(_Indices({**bucket.ranges, **launched}).bounds, window.reach)
    spans = [(low, high) for low, high in bounds if high >= 0 and low < count] or [(0, 0)]
    return max(min(low for low, _ in spans), 0), min(max(high for _, high in spans), count - 1)
