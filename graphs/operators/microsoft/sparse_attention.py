"""SparseAttention, of Phi-3-small: grouped attention in which each block of queries sees only some blocks of keys."""

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.arrays import arange, gather, merge_axes, narrow, pick, repeat, reshape, search
from lahar.graphs.ir.constants import fail_if, known_sizes, read_back
from lahar.graphs.ir.sizes import Size, ceil_div
from lahar.graphs.ir.values import Value, apply, cast
from lahar.graphs.operators.attention import attend, rotate, side_by_side
from lahar.graphs.operators.microsoft import kv_cache
from lahar.graphs.operators.microsoft.domain import microsoft
from lahar.graphs.operators.microsoft.group_query_attention import angles_at, split_heads
from lahar.graphs.operators.operands import expect


def _look_up(tables: Value, layouts: Value, places: Value) -> Value:
    return gather(merge_axes(tables, 0, 2), layouts * tables.shape[1] + places, 0)


def _check_sorted(rows: Value, columns: Value) -> None:
    """A column may be lower than the one before it only where a row starts, or in the padding after the last."""
    (count, width), entries = rows.shape, columns.shape[1] - 1
    layouts, entry = arange(count, 2), arange(entries) + 1
    row = search(lambda place: _look_up(rows, layouts, place) < entry, layouts * 0, width - 1, width)
    falls = narrow(columns, 1, 1, entries) < narrow(columns, 1, 0, entries)
    fail_if(falls & (_look_up(rows, layouts, row) > entry), "each row of its block_col_indices must be in order")


def _visible_blocks(rows: Value, columns: Value, heads: int, queries: Value, blocks: Size) -> Value:
    """Whether each head's layout lists each of the first blocks of keys, for the queries in these blocks."""
    layouts, wanted = apply("fmod", arange(heads, 4, 1), rows.shape[0]), arange(blocks, 4, 3)
    start, end = _look_up(rows, layouts, queries), _look_up(rows, layouts, queries + 1)
    found = search(lambda place: _look_up(columns, layouts, place) < wanted, start, end, rows.shape[1])
    return (found < end) & apply("equal", _look_up(columns, layouts, found), wanted)


@microsoft("SparseAttention")
def sparse_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value,
    past_value: Value,
    rows: Value,
    columns: Value,
    sizes: Value,
    lengths: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> list[Value]:
    """`rows` and `columns` are masks of blocks in CSR form, which the heads take in turn. They mask, and save no work.

    `lengths` is each sequence's length, new tokens included, and `sizes` the longest. The cache is as in
    GroupQueryAttention.
    """
    expect("block_row_indices", rows, (None, None))
    expect("block_col_indices", columns, (rows.shape[0], None))
    if rows.shape[1] < 2 or columns.count < 1:
        raise GraphError("its block_row_indices and block_col_indices must list at least one block")
    if sparse_block_size < 1 or num_heads % rows.shape[0]:
        raise GraphError("its sparse_block_size must be positive, and its layouts must divide its heads")
    _check_sorted(rows := cast(rows, np.int32), columns := cast(columns, np.int32))
    q, k, v = split_heads(q, k, v, num_heads, kv_num_heads)
    batch, _, length, size = q.shape
    expect("keys", k, (batch, kv_num_heads, length, size))
    expect("past key", past_key, (batch, kv_num_heads, None, size))
    expect("past value", past_value, past_key.shape)
    (total,), end = known_sizes(read_back(sizes)[0]), reshape(cast(lengths, np.int32), (batch, 1, 1, 1))
    fail_if(end > (rows.shape[1] - 1) * sparse_block_size, "a sequence is longer than its mask of blocks")
    start = apply("maximum", end - length, 0)
    queries = start + arange(length, 4, 2)
    if do_rotary:
        angles = angles_at(pick(queries, 3, 0), cosines, sines)
        q, k = rotate(q, *angles, rotary_interleaved), rotate(k, *angles, rotary_interleaved)
    k, v = kv_cache.full_cache([past_key, past_value], [k, v], start, end, total).present

    keys, block = k.shape[2], sparse_block_size
    listed = _visible_blocks(rows, columns, num_heads, queries / block, ceil_div(keys, block))
    visible = [arange(keys, 4, 3) < apply("minimum", end, queries + 1), narrow(repeat(listed, 3, block), 3, 0, keys)]
    return [side_by_side(attend(q, k, v, scale=scale or None, visible=visible)[0]), k, v]
