"""Operators that onnxruntime-genai's builder writes, and that a plain onnxruntime session cannot run on a CPU."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import lahar
from benchmarks.scheduling import counting_runs
from tests.answers import as_onnx, assert_close, normal, onnxruntime_outputs
from tests.graphs.operators.microsoft_cases import ROTATION, case, codes, gqa
from tests.graphs.operators.test_transformers import on_gpu_kernels
from tests.graphs.samples import graph_of, only_on

FP4, FP8 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn


def fp4_layer(columns, depth, block):
    """A function that builds it, and its weights as floats."""
    packed, scales = codes(columns, depth // 2), (1 + normal(columns, -(-depth // block)) ** 2).astype(FP8)
    unpacked = np.stack([packed & 15, packed >> 4], 2).reshape(columns, depth).view(FP4)
    weights = np.float32(unpacked) * np.float32(scales).repeat(block, 1)[:, :depth] / 8

    def layer(b, x, *more):
        operands = map(b.constant, (packed, scales.view(np.uint8), np.float32([1 / 8]), *more))
        return b.MatMulBlockQuantizedFp4Weight(x, *operands, block_size=block)

    return layer, weights


def fp8_layer(columns, depth, block):
    stored, scales = (40 * normal(columns, depth)).astype(FP8), normal(columns, -(-depth // block)) / 40

    def layer(b, x, *more):
        return b.MatMulBlockQuantizedFp8Weight(x, *map(b.constant, (stored, scales, *more)), block_size=block)

    return layer, np.float32(stored) * scales.repeat(block, 1)[:, :depth]


@pytest.mark.parametrize(
    ("make", "block", "depth"),
    [
        (fp4_layer, 16, 256),
        (fp8_layer, 256, 256),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(fp8_layer, 128, 256), (fp8_layer, 128, 250)]),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(fp4_layer, 16, 250), (fp4_layer, 256, 256)]),
    ],
)
def test_block_scaled_weights_agree_and_keep_their_own_bits(load, make, block, depth):
    layer, weights = make(512, depth, block)
    runner = load(graph := graph_of(layer, x=("batch", "length", depth)))
    before = runner.memory().used
    for x in (normal(1, 1, depth), normal(2, 9, depth)):
        assert_close(runner.run({"x": x})["y"], x @ weights.T, 1e-5)
        if load.kind != "host" and x.shape[1] == 1:
            assert runner.memory().used - before < 1.2 * graph.constant_bytes
            assert runner.plan({"x": x}).arena_bytes < graph.constant_bytes / 8


@on_gpu_kernels
@pytest.mark.parametrize("dtype", [np.float16, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.slow)])
def test_only_fp8_weights_round_their_activations(load, dtype):
    (fp4, four), (fp8, eight) = fp4_layer(12, 40, 16), fp8_layer(12, 40, 16)
    x, bias, scale = normal(3, 40).astype(dtype), normal(12).astype(dtype), np.float32([2**-8])
    graph = graph_of(lambda b, x: {"4": fp4(b, x, scale, bias), "8": fp8(b, x, scale, bias)}, x=(dtype, 3, 40))
    got, rounded = load(graph).run({"x": x}), np.float32((np.float32(x) / scale).clip(-448, 448).astype(FP8)) * scale
    for name, sums in {"4": np.float32(x) @ four.T, "8": rounded @ eight.T}.items():
        assert got[name].dtype == dtype
        assert_close(np.float32(got[name]), sums + np.float32(bias), ml_dtypes.finfo(dtype).eps)


def packed_case(lengths, longest, stacked=False):
    """PackedMultiHeadAttention, and what MultiHeadAttention gives in onnxruntime for each sequence by itself."""
    bounds, offsets = np.int32(np.cumsum([0, *lengths])), np.zeros((len(lengths), longest), np.int32)
    qkv, bias, extra = normal(3, sum(lengths), 32), normal(96), normal(len(lengths), 2, longest, longest)
    answers = []
    for number, (start, end) in enumerate(pairwise(bounds)):
        own = extra[number : number + 1, :, : end - start, : end - start]
        alone = case("MultiHeadAttention", *qkv[:, None, start:end], bias, None, own, num_heads=2, scale=0.5)
        answers += [onnxruntime_outputs(alone.model, alone.feeds)["y"][0]] if end > start else []
    front = [qkv.reshape(3, -1, 2, 16).transpose(1, 2, 0, 3), None, None] if stacked else qkv
    layer = case("PackedMultiHeadAttention", *front, bias, offsets, bounds, extra, num_heads=2, scale=0.5)
    return layer, np.vstack(answers)


@on_gpu_kernels
@pytest.mark.parametrize("stacked", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_packed_sequences_attend_each_by_itself(load, stacked):
    layer, expected = packed_case([1, 0, 4, 2, 5], 6, stacked)
    runner = load(layer.model)
    assert_close(runner.run(layer.feeds)["y"], expected, 1e-4)
    for bounds, cause in [
        ([0, 1, 1, 5, 7, 11], "must rise"),
        ([0, 2, 1, 5, 7, 12], "must rise"),
        ([0] * 5 + [12], "room"),
    ]:
        with pytest.raises(lahar.InputError, match=cause):
            runner.run(layer.feeds | {"x5": np.int32(bounds)})


def paged_case(**options):
    """A prompt, a token and a later piece of a prompt in shuffled blocks, and GroupQueryAttention's answer for each."""
    steps, sink = [(0, 5), (9, 1), (6, 3)], normal(4)
    table = np.int32([[7, 2, -1], [0, 8, 4], [5, 1, 3]])
    before, after = np.full((2, 2, 9, 4, 2, 16), np.nan, np.float32)
    layers, answers = [gqa(1, new, past, do_rotary=1, sink=sink, **options) for past, new in steps], []
    for blocks, layer in zip(table, layers, strict=True):
        y, *present = onnxruntime_outputs(layer.model, layer.feeds).values()
        answers.append(y[0])
        for caches, rows in ((before, layer.inputs[3:5]), (after, present)):
            at = np.arange(rows[0].shape[2])
            caches[:, blocks[at // 4], at % 4] = np.array(rows)[:, 0].swapaxes(1, 2)
    qkv, (pasts, news) = [np.vstack([x.inputs[n][0] for x in layers]) for n in range(3)], np.int32(steps).T
    inputs = [*qkv, *before, np.int32(np.cumsum([0, *news])), pasts, table, *ROTATION, None, sink]
    layer = case("PagedAttention", *inputs, outputs="ykv", num_heads=4, kv_num_heads=2, do_rotary=1, **options)
    return layer, {"y": np.vstack(answers), "k": after[0], "v": after[1]}


@on_gpu_kernels
@pytest.mark.parametrize(
    "options", [{"local_window_size": 3, "softcap": 2.0}, pytest.param({}, marks=pytest.mark.slow)]
)
def test_paged_sequences_agree_with_contiguous_ones(load, options):
    layer, expected = paged_case(**options)
    runner = load(layer.model)
    assert_close(runner.run(layer.feeds), expected, 1e-4)
    for wrong, cause in [
        ({"x7": layer.inputs[7] + 1}, "names a block"),
        ({"x6": np.int32([0, 12, 6])}, "out of range"),
    ]:
        with pytest.raises(lahar.InputError, match=cause):
            runner.run(layer.feeds | wrong)


def sparse_layers(b, qkv, mask, past_key, past_value, order=1):
    """Two layouts over 4 blocks of 16, with the subgraph that the builder gives the attention mask."""
    rows, columns = (
        np.int32([[0, 1, 3, 5, 7], [0, 1, 2, 4, 8]]),
        np.int32([[0, 0, 1, 1, 2, 0, 3, -1], [0, 1, 0, 2, 0, 1, 2, 3]]),
    )
    total, ends = b.Cast(b.Gather(b.Shape(mask), 1), to=6), b.Cast(b.ReduceSum(mask, [1], keepdims=0), to=6)
    tables = [b.constant(f(normal(64, 8))) for f in (np.cos, np.sin)]
    y, *presents = b.SparseAttention(
        qkv, None, None, past_key, past_value, b.constant(rows), b.constant(columns[:, ::order]), total, ends, *tables,
        num_heads=4, kv_num_heads=2, sparse_block_size=16, do_rotary=1, outputs=3,
    )  # fmt: skip
    return {"y": y, "present_0": presents[0], "present_1": presents[1]}


CACHE = "batch", 2, "past", 16
SPARSE = {"qkv": ("batch", "new", 128), "mask": (np.int64, "batch", "total"), "past_0": CACHE, "past_1": CACHE}


def sparse_answers(graph, qkv):
    """onnxruntime's kernel needs each present to be the same buffer as its past."""
    session = onnxruntime.InferenceSession(as_onnx(graph).SerializeToString())
    binding = session.io_binding()
    binding.bind_cpu_input("qkv", qkv)
    binding.bind_cpu_input("mask", np.ones(qkv.shape[:2], np.int64))
    binding.bind_output("y")
    buffers = [onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in np.zeros((2, 1, 2, 64, 16), np.float32)]
    for number, buffer in enumerate(buffers):
        binding.bind_ortvalue_input(f"past_{number}", buffer)
        binding.bind_ortvalue_output(f"present_{number}", buffer)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


@only_on(pytest.param("vulkan", marks=pytest.mark.slow), pytest.param("discrete", marks=pytest.mark.slow), "host")
def test_sparse_attention_decodes_as_onnxruntime_reads_a_prompt(load):
    graph, qkv = graph_of(sparse_layers, **SPARSE), normal(1, 60, 128)
    runner, expected = load(graph, max_batch=2, max_delay=0.2), sparse_answers(graph, qkv)
    states, starts = [runner.state(), runner.state()], [0, 0]
    for ends in [(31, 50), (32, 51), (33, 52), (60, 60)]:
        with counting_runs(runner) as runs:
            feeds = [{"qkv": qkv[:, a:z], "mask": np.ones((1, z), np.int64)} for a, z in zip(starts, ends, strict=True)]
            futures = [runner.submit(own, state=state) for own, state in zip(feeds, states, strict=True)]
            for future, a, z in zip(futures, starts, ends, strict=True):
                assert_close(future.result()["y"], expected[:, a:z], 1e-4)
        assert len(runs) == 1 or ends != (33, 52) or load.kind == "host"
        starts = ends


def test_a_sparse_layout_whose_rows_are_out_of_order_is_refused():
    with pytest.raises(lahar.GraphError, match="must be in order"):
        graph_of(lambda *inputs: sparse_layers(*inputs, order=-1), **SPARSE)


@only_on("host")
@pytest.mark.parametrize(("rows", "columns"), [([[0, 0]], (1, 0)), (np.zeros((0, 2)), (0, 1))])
def test_a_sparse_layout_with_no_blocks_is_refused(load, rows, columns):
    layout, lengths = [np.int32(rows), np.zeros(columns, np.int32)], np.int32([[3], [3]])
    inputs = [normal(1, 3, 48), None, None, *normal(2, 1, 1, 16, 16), *layout, *lengths]
    layer = case("SparseAttention", *inputs, outputs="ykv", num_heads=1, kv_num_heads=1, sparse_block_size=16)
    with pytest.raises(lahar.LaharError, match="at least one block"):
        load(layer.model).run(layer.feeds)
