"""How `./dev vendors` reads AMD's machine code, on listings that are short enough to count by hand."""

import pytest

from benchmarks.vendor_drivers.hot_loops import Loop, hot_loop

pytestmark = pytest.mark.no_device

ROUNDING = """Compute Shader
BB1:
\tv_fma_mixhi_f16 v1, v2, v3, 0
\ts_cbranch_scc1 BB1
"""
TILE = """Compute Shader
BB0:
\tv_fma_f32 v0, v1, v2, v3
BB1:
\tbuffer_load_b128 v[0:3], v4
\tds_load_b128 v[4:7], v5
\tv_wmma_f32_16x16x16_f16 v[8:15], v[0:7], v[16:23], v[8:15]
\ts_waitcnt vmcnt(0)
\tv_wmma_f16_16x16x16_f16 v[24:27], v[0:7], v[16:23], v[24:27]
\tv_fma_f32 v0, v1, v2, v3
\ts_cbranch_scc1 BB1
BB2:
\tbuffer_store_b32 v0, v1
"""
UNROLLED = """Compute Shader
BB0:
\tv_dot4_i32_iu8 v0, v1, v2, v0
\tv_dot4_i32_iu8 v0, v3, v4, v0
\tv_dual_fmac_f32 v5, v6, v7 :: v_dual_fmac_f32 v8, v9, v10
"""


def test_a_loop_is_counted_without_what_surrounds_it_and_its_scales_are_no_products():
    expected = Loop(multiplies=3, shared_reads=1, global_loads=1, overlapped=1, instructions=7, products=128 + 64)
    assert hot_loop(ROUNDING + TILE) == expected


def test_an_unrolled_kernel_counts_whole_though_a_lesser_one_has_a_loop():
    expected = Loop(multiplies=4, shared_reads=0, global_loads=0, overlapped=0, instructions=3, products=8)
    assert hot_loop(ROUNDING + UNROLLED) == expected
