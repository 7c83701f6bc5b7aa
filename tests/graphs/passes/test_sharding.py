"""A tensor may be larger than the device can bind or allocate."""

from dataclasses import replace

import numpy as np
import pytest

import lahar
from lahar.graphs.cache import fingerprints
from lahar.graphs.ir.primitives import Role
from lahar.graphs.ir.sizes import recording_guards, traced_value
from lahar.graphs.ir.target import MIB, Target
from lahar.graphs.ir.values import evaluate, toposort
from lahar.graphs.passes.lowering.sharding import shard
from lahar.graphs.passes.lowering.softmax import lower_softmax
from lahar.graphs.passes.rewrite import rewriting
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from tests.answers import as_onnx, assert_agrees, assert_close, normal, printed_by, segments_of
from tests.graphs.operators.test_experts import codes_of
from tests.graphs.passes.test_pictures import group_norm
from tests.graphs.samples import graph_of
from tests.graphs.test_differential import GRAPHS, RandomGraph

KIB = 1 << 10
RANDOM = np.random.default_rng(0)
TABLE = normal(1100, 96) / 8
CODES, SCALES = RANDOM.integers(-127, 128, (2200, 128), np.int8), RANDOM.uniform(0.001, 0.002, 2200).astype("f4")
NIBBLES, BLOCK_SCALES = RANDOM.integers(0, 256, (4200, 4, 16), np.uint8), normal(4200, 4) / 64
IDS = np.array([[0, 1099, 512, -1, 1023, 1024, 7]])


def tied(b, table, ids):
    return b.ReduceMax(b.Tanh(b.Gather(table, ids)) @ b.Transpose(table), [1])


def four_bits(b, ids):
    options = {"block_size": 32, "bits": 4, "domain": "com.microsoft"}
    rows = b.GatherBlockQuantized(NIBBLES.reshape(4200, 64), ids, BLOCK_SCALES, **options)
    return b.MatMulNBits(rows, NIBBLES, BLOCK_SCALES, K=128, N=4200, **options)


def decoder(b, x):
    x = group_norm(b, b.Conv(x, normal(16, 4, 3, 3) / 6, pads=[1] * 4), 4)
    x = b.Resize(x * b.Sigmoid(x), None, np.float32([1, 1, 2, 2]))
    return b.Conv(x, normal(3, 16, 3, 3) / 12, normal(3), pads=[0, 0, 1, 1], strides=[2, 2])


def quantized_experts(b, x):
    """Its 40 rows are grouped by expert."""
    fc1, fc2 = ([codes_of(8, 6, n, k // 2), normal(6, n, k // 32) / 40, None] for n, k in [(768, 128), (128, 768)])
    options = {"k": 2, "expert_weight_bits": 4, "block_size": 32, "activation_type": "silu"}
    return b.QMoE(x, x @ normal(128, 6), *fc1, *fc2, **options, domain="com.microsoft")


def attention(b, x):
    return b.Softmax(x @ b.Transpose(x) / 512) @ x


CASES = {
    "a tied vocabulary": (lambda b, ids: tied(b, b.constant(TABLE), ids), IDS),
    "a vocabulary in bytes": (lambda b, ids: tied(b, b.DequantizeLinear(CODES, SCALES, axis=0), ids), IDS),
    "a vocabulary in four bits": (four_bits, IDS),
    "a table with one column": (lambda b, ids: b.Gather(TABLE.ravel(), ids * 90), IDS),
    "a stack of experts": (lambda b, ids: normal(7, 1, 96) @ b.Gather(TABLE.reshape(11, 96, 100), ids), IDS[0] % 11),
    "experts in four bits": (quantized_experts, normal(40, 128)),
    "a deep matmul": (lambda b, x: b.Reshape(x, [1, -1]) @ TABLE.reshape(-1, 1), normal(1100, 96) / 8),
    "a decoder of pictures": (decoder, normal(1, 4, 37, 30)),
    "a head that is 512 wide": (attention, normal(150, 512)),
    "a transposed feed and output": (lambda b, x: b.Transpose(x) + 1, normal(700, 130)),
    "a softmax down the columns": (lambda b, x: b.Softmax(x, axis=0), normal(1100, 70)),
    "a reshape across the shards": (lambda b, x: b.Reshape(b.Relu(x), [3, -1, 7]) * 2, normal(700, 99)),
}
DEVICES = {
    "a small allocation": ("", {"allocation_bytes": 256 * KIB}),
    "four small bindings": ("minimal", {"binding_bytes": 64 * KIB}),
    "both, with staging": ("discrete", {"allocation_bytes": 256 * KIB, "binding_bytes": 64 * KIB, "bindings": 4}),
}
QUICK = {
    "a small allocation": ("a vocabulary in four bits", "a deep matmul", "a decoder of pictures"),
    "four small bindings": ("a tied vocabulary", "a stack of experts"),
    "both, with staging": ("a table with one column", "a transposed feed and output"),
}


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        pytest.param(case, kind, marks=[pytest.mark.slow] * (case not in QUICK[kind]))
        for case in CASES
        for kind in DEVICES
    ],
)
def test_tensors_past_the_devices_limits_agree_with_onnxruntime(case, kind, limit, monkeypatch):
    (layers, x), (target, limits) = CASES[case], DEVICES[kind]
    monkeypatch.setenv("LAHAR_TARGET", target)
    limit(**limits)
    graph = graph_of(layers, x=(x.dtype.type, *x.shape))
    with lahar.Runner(graph, "vulkan") as runner:
        assert_agrees(runner, as_onnx(graph), {"x": x}, 1e-4)
        regions = [x for own in segments_of(runner, {"x": x}) for c in own.commands for x in (*c.reads, *c.writes)]
    assert max(x.offset + x.size for x in regions) <= limits.get("allocation_bytes", 1024 * MIB)


def test_one_model_serves_sizes_on_both_sides_of_the_limit(limit, traces):
    limit(allocation_bytes=256 * KIB)
    with lahar.Runner(graph_of(lambda b, x: x - b.ReduceMax(x, [0]), x=("n", 64)), "vulkan") as runner:
        for rows in (5, 1500, 900, 1400, 1450, 3000, 1025, 1024):
            x = normal(rows, 64)
            assert_close(runner.run({"x": x})["y"], x - x.max(0))
    assert len(traces) < 7


def test_each_shard_of_a_weight_is_held_once_and_read_once(limit):
    limit(allocation_bytes=256 * KIB)
    x = normal(1, 96)
    with lahar.Runner(graph_of(lambda b, x: x @ TABLE.T, x=x.shape), "vulkan") as runner:
        assert_close(runner.run({"x": x})["y"], x @ TABLE.T)
        reads = [x for own in segments_of(runner, {"x": x}) for command in own.commands for x in command.reads]
    assert sum(x.size for x in reads if x.block[0] == "weights") < 1.05 * TABLE.nbytes


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"stream_weights": True, "memory_limit": 600 * KIB}])
def test_a_sharded_vocabulary_serves_a_state(limit, options):
    def layers(b, ids, past):
        table = b.constant(TABLE)
        present = b.Concat(past, b.Gather(table, ids), axis=0)
        return {"y": b.ReduceMax(present, [0]) @ b.Transpose(table), "present": present}

    limit(allocation_bytes=128 * KIB)
    with lahar.Runner(graph_of(layers, ids=(np.int64, "n"), past=("p", 96)), "vulkan", **options) as runner:
        state = runner.state({"present": "past"})
        for start, end in [(0, 4), (4, 5), (5, 6)]:
            got = runner.run({"ids": IDS[0, start:end]}, state=state)["y"]
            assert_close(got, TABLE[IDS[:, :end]].max(1) @ TABLE.T, 2e-3 if "precision" in options else 1e-5)


def test_a_large_weight_may_be_sliced_to_a_free_length(limit):
    limit(allocation_bytes=256 * KIB)
    graph = graph_of(lambda b, x: x + b.Slice(TABLE, [0], b.Shape(x, end=1)), x=("n", 96))
    with lahar.Runner(graph, "vulkan") as runner:
        for rows in (9, 13, 1090):
            assert_close(runner.run({"x": normal(rows, 96)})["y"], normal(rows, 96) + TABLE[:rows])


def test_a_later_engine_finds_the_shards_on_disk(limit, cache, traces, monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_LAYERS", 0)
    limit(allocation_bytes=256 * KIB)
    model, x = as_onnx(graph_of(lambda b, x: x - b.ReduceMax(x, [0]), x=("n", 64))), normal(1500, 64)
    for _ in range(2):
        with lahar.Runner(lahar.load(model), "vulkan") as runner:
            assert_close(runner.run({"x": x})["y"], x - x.max(0))
    assert len(traces) == 1


def test_a_device_tensor_past_the_bindings_is_read_and_written_whole(limit):
    limit(binding_bytes=64 * KIB, bindings=4, uniform_pointers=False)
    x = normal(400, 128)
    with lahar.Runner(graph_of(lambda b, x: b.Transpose(x), x=x.shape), "vulkan") as runner:
        assert np.array_equal(runner.run({"x": runner.upload(x)}, keep=["y"])["y"], x.T)


def test_scores_past_the_budget_pass_through_it_a_shard_at_a_time(limit):
    limit(allocation_bytes=2 * MIB)
    x = normal(2048, 260)  # The head is too wide for flash attention, and the scores take 16 MiB.
    graph = graph_of(attention, x=x.shape)
    with lahar.Runner(graph, "vulkan") as runner:
        assert runner.plan({"x": x}).peak_live_bytes < 12 * MIB


def test_a_batch_whose_shards_would_pass_the_budget_still_runs_in_parts(limit):
    limit(allocation_bytes=MIB)
    x, weights = normal(12_000, 64), normal(64, 64)
    with lahar.Runner(graph_of(lambda b, x: x @ weights, x=("n", 64)), "vulkan", memory_limit=4 * MIB) as runner:
        assert_close(runner.run({"x": x})["y"], x @ weights)


@pytest.mark.parametrize(
    ("layers", "options", "error", "message"),
    [
        (lambda b, x: b.CumSum(x, 0), {}, lahar.OutOfMemoryError, "needs it whole"),
        (lambda b, x: x - b.ReduceMax(x), {"keep": ["y"]}, lahar.OutOfMemoryError, "as a device tensor"),
        (lambda b, x: b.Expand(x, [10**6, 1]) - b.ReduceMax(x), {}, lahar.OutOfMemoryError, "past the memory limit"),
        (
            lambda b, x: b.Gather(b.Reshape(b.Expand(x, [30_000, 1]), [-1]), b.Cast(x, to="int64")),
            {},
            lahar.UnsupportedError,
            "numbers 3,000,000,000 elements",
        ),
    ],
)
def test_what_has_to_be_whole_is_refused(layers, options, error, message, limit):
    limit(allocation_bytes=256 * KIB)
    with lahar.Runner(graph_of(layers, x=(100_000,)), "vulkan") as runner, pytest.raises(error, match=message):
        runner.run({"x": normal(100_000)}, **options)


REAL_SIZES = {
    "a tied vocabulary of 2.5 GiB": """
        table = np.random.default_rng(0).random((262_144, 2560), np.float32)
        table.flags.writeable = False
        ids, weights = b.input("x", "int64", ("n",)), b.constant(table)
        y, x = b.Gather(weights, ids) @ b.Transpose(weights), np.array([0, 262_143, 209_716])
        is_right = lambda got: np.allclose(got, table[x] @ table.T, 1e-4)
    """,
    "a stack of experts of 2.5 GiB": """
        stack, row = np.random.default_rng(0).random((20, 4096, 8192), np.float32), np.ones((2, 1, 4096), "f4")
        stack.flags.writeable = False
        y, x = row @ b.Gather(stack, b.input("x", "int64", (2,))), np.array([19, 3])
        is_right = lambda got: np.allclose(got, row @ stack[x], 1e-4)
    """,
    "a feed and an output of over 2^31 elements": """
        x = np.resize(np.arange(251, dtype=np.uint8), 2**31 + 1000)
        fed = b.input("x", "uint8", ("n",))
        y = b.Slice(fed, [-1], [-(2**62)], [0], [-1])
        is_right = lambda got: all(np.array_equal(a, b) for a, b in zip(np.split(got, 8), np.split(x[::-1], 8)))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("case", REAL_SIZES)
def test_at_real_size(case):
    script = f"""
        import numpy as np, lahar
        b = lahar.GraphBuilder()
        {REAL_SIZES[case]}
        with lahar.Runner(b.build(dict(y=y)), "vulkan", memory_limit=6 << 30) as runner:
            print(is_right(runner.run(dict(x=x))["y"]))
    """
    assert printed_by(script).strip() == "True"


@pytest.mark.no_device
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(5 * GRAPHS)])
def test_a_random_graph_keeps_its_values_at_every_size_that_passes_the_shards_guards(seed):
    graph, target = RandomGraph(seed), Target(binding_bytes=4 * KIB)
    traced = trace(Stage.of(lahar.load(graph.model)), {"x": graph.feeds(n=3, m=11)["x"].shape}, {})
    with recording_guards() as guards:
        results = shard(rewriting(lower_softmax)(list(traced.outputs.values()), target), target)
    guarded = replace(traced, guards=traced.guards.union(guards))
    for n, m in [(3, 11), (3, 10), (3, 12), (4, 11), (2, 9)]:
        x = graph.feeds(n=n, m=m)["x"]
        if (sizes := guarded.bind({"x": x.shape}, {})) or (n, m) == (3, 11):
            for new, old in zip(results, traced.outputs.values(), strict=True):
                assert_close(*(evaluate(y, sizes, {traced.inputs["x"]: x}) for y in (new, old)), 1e-4)
    computed = [x for x in toposort(results, lambda x: x.folded) if x.primitive.role in (Role.CORE, Role.REDUCTION)]
    assert all(traced_value(x.count) * 4 <= 4 * KIB for x in computed)
