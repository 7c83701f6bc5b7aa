"""`lahar.load` of an exported program gives an ordinary graph."""

import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.export import Dim, _patches, export

import lahar

pytestmark = pytest.mark.no_device


def module_of(function, **buffers):
    module = type("Module", (torch.nn.Module,), {"forward": function})()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def run(program, **feeds):
    with lahar.Runner(lahar.load(program), "vulkan") as runner:
        return runner.run({name: np.asarray(x) for name, x in feeds.items()})


def test_a_saved_module_runs_at_other_sizes_in_a_process_without_pytorch(tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    program = export(layer, (torch.randn(2, 5, 16),), dynamic_shapes={"src": {0: Dim("batch"), 1: Dim("length")}})
    graph, x = lahar.load(program), torch.randn(1, 9, 16)
    expected = layer(x).detach().numpy()
    layer.linear1.weight.data.zero_()  # The graph has its own copy.
    lahar.save(graph, tmp_path / "layer.lahar")
    np.save(tmp_path / "x.npy", x)
    script = (
        "import sys; sys.modules['torch'] = None; import lahar, numpy as np\n"
        "with lahar.Runner(lahar.load('layer.lahar'), 'vulkan') as runner:\n"
        "    np.save('y.npy', runner.run({'src': np.load('x.npy')})['output_0'])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)


def test_inputs_bear_the_names_of_parameters_and_outputs_the_keys():
    def forward(self, X, pair, times, unused, *, bias):
        return {"sum": X + pair[0] * times, "more": [pair[1] + bias, X], "X": X + 1, "nothing": None}

    one = torch.ones(2)
    program = export(module_of(forward), (one * 1, [one * 2, one * 3], 10, one * 0), {"bias": one * 4})
    feeds = {"X": one, "pair.0": one * 2, "pair.1": one * 3, "unused": one, "bias": one * 4}
    assert list(lahar.load(program).inputs) == list(feeds)
    outputs = {name: x[0] for name, x in run(program, **feeds).items()}
    assert outputs == {"sum": 21, "more.0": 7, "more.1": 1, "X.output": 2}


def test_outputs_without_keys_are_numbered_and_a_written_input_is_one_more():
    program = export(module_of(lambda self, x: (x.mul_(2) + 1, x.shape[0])), (torch.ones(3),))
    outputs = {name: x.tolist() for name, x in run(program, x=torch.ones(3)).items()}
    assert outputs == {"output_0": [3, 3, 3], "output_1": 3, "x.updated": [2, 2, 2]}
    Pair = namedtuple("Pair", "low high")
    assert list(lahar.load(export(module_of(lambda self, x: Pair(x - 1, x + 1)), (torch.ones(3),))).outputs) == [
        "low",
        "high",
    ]


def test_a_state_carries_an_updated_buffer_from_its_value_in_the_module(tmp_path):
    module = module_of(lambda self, x: self.total.add_(x) * 2, total=torch.tensor([10.0, 20.0]))
    lahar.save(lahar.load(export(module, (torch.ones(2),))), tmp_path / "total.lahar")
    with lahar.Runner(lahar.load(tmp_path / "total.lahar"), "vulkan") as runner, runner.state() as state:
        assert set(runner.graph.inputs) == {"x", "past.total"}
        for _ in range(2):
            got = runner.run({"x": np.ones(2, np.float32)}, state=state)["output_0"]
            assert got.tolist() == module(torch.ones(2)).tolist()
        with runner.state(initial={"past.total": np.zeros(2, np.float32)}) as other:
            assert runner.run({"x": np.ones(2, np.float32)}, state=other)["output_0"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("branch", "size", "good", "bad", "is_saved"),
    [
        (lambda n: n > 4, Dim("n", min=5), 9, 3, False),
        (lambda n: n < 8, Dim("n", max=7), 1, 8, True),
        (lambda n: n % 2 == 0, Dim.AUTO, 10, 9, False),
        (lambda n: n % 2 == 0, Dim.AUTO, 10, 9, True),
        (lambda n: n % 2 == 0, 2 * Dim("half"), 10, 9, False),
    ],
)
def test_a_size_that_would_take_another_branch_is_refused(branch, size, good, bad, is_saved, tmp_path):
    module = module_of(lambda self, x: x + x.shape[0] // 2 if branch(x.shape[0]) else -x)
    program = export(module, (torch.ones(6),), dynamic_shapes=[{0: size}])
    program = saved(program, tmp_path) if is_saved else program
    assert run(program, x=torch.ones(good))["output_0"].tolist() == module(torch.ones(good)).tolist()
    with pytest.raises(lahar.InputError, match="the export requires"):
        run(program, x=torch.ones(bad))


def test_what_cannot_be_loaded_is_named():
    @torch.library.custom_op("tests::exported_twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    with pytest.raises(lahar.UnsupportedError, match=r"tests\.exported_twice"):
        lahar.load(export(module_of(lambda self, x: twice(x) + 1), (torch.ones(2),)))
    with pytest.raises(lahar.FormatError, match=r"torch\.export\.export"):
        lahar.load(torch.nn.Linear(2, 2))


def test_importing_lahar_does_not_import_torch():
    script = "import lahar, sys; lahar.load('examples/digits/digits.lahar'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_graph_with_loops_and_branches_saves(tmp_path):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (torch.linalg.inv(x),))

    x = torch.eye(6) + torch.rand(6, 6) / 10
    lahar.save(lahar.load(export(module_of(forward), (x,))), tmp_path / "loops.lahar")
    np.testing.assert_allclose(run(tmp_path / "loops.lahar", x=x)["output_0"], x.inverse().sin(), atol=1e-5)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: {"a.b": x + 1, "a": {"b": x + 2}}, "outputs would be named 'a.b'"),
        (lambda self, x: {"x": x + 1, "x.output": x + 2}, "outputs would be named 'x.output'"),
        (lambda self, x: {"present": {"total": self.total.add_(x) * 2}}, "outputs would be named 'present.total'"),
        (lambda self, x: None, "returns no tensor"),
    ],
)
def test_no_output_is_lost_to_another_of_its_name(forward, message):
    with pytest.raises(lahar.UnsupportedError, match=message):
        lahar.load(export(module_of(forward, total=torch.ones(2)), (torch.ones(2),)))


def test_a_state_starts_from_a_complex_buffer():
    module = module_of(lambda self, x: self.total.add_(x).abs(), total=torch.tensor([2 + 4j]))
    with lahar.Runner(lahar.load(export(module, (torch.ones(1),))), "vulkan") as runner:
        np.testing.assert_allclose(
            runner.run({"x": np.ones(1, np.float32)}, state=runner.state())["output_0"], [5], 1e-6
        )


@pytest.mark.parametrize(
    "function",
    [lambda self, x, n: torch.arange(n) + x[:3], lambda self, x, n: (x[x < n] + x[:3]) * x[x < n].mean()],
    ids=["number", "mask"],
)
def test_a_size_that_the_export_assumes_of_the_data_is_checked(function):
    program = export(module_of(function), (x := torch.arange(6.0), torch.tensor(3)))
    np.testing.assert_allclose(run(program, x=x, n=3)["output_0"], function(None, x, torch.tensor(3)))
    with pytest.raises(lahar.InputError, match="PyTorch assumes"):
        run(program, x=x, n=1)


def saved(program, folder):
    torch.export.save(program, folder / "program.pt2")
    return torch.export.load(folder / "program.pt2")


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
        self.register_buffer("buffer", torch.tensor([5.0, 7.0]))
        self.register_buffer("unused", torch.zeros(2))

    def forward(self, x, pair, *, unused, bias):
        return x * self.weight + pair[0] * self.buffer - pair[1]["y"] + 2 * bias


def exported_with(module, changes, **options):
    x, first, y, unused, bias = (changes.get(name, torch.zeros(2)) for name in ("x", "first", "y", "unused", "bias"))
    return export(module, (x, [first, {"y": y}]), {"bias": bias, "unused": unused}, **options)


strictness = pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])


@strictness
@pytest.mark.parametrize(
    ("changes", "names", "is_saved"),
    [
        (lambda m, z: {"x": z, "first": z}, "input 'x' and as input 'pair.0'", True),
        (lambda m, z: {"y": z, "bias": z}, "input 'pair.1.y' and as input 'bias'", False),
        (lambda m, z: {"x": m.weight}, "input 'x' and as weight 'weight'", True),
        (lambda m, z: {"y": m.buffer}, "input 'pair.1.y' and as weight 'buffer'", False),
    ],
)
def test_an_export_that_took_one_tensor_for_two_is_refused(changes, names, is_saved, strict, tmp_path):
    program = exported_with(module := Weighted(), changes(module, torch.zeros(2)), strict=strict)
    for each in (program, saved(program, tmp_path)) if is_saved else (program,):
        with pytest.raises(lahar.UnsupportedError, match=f"{names}.*a tensor of its own"):
            lahar.load(each)


def test_one_example_for_two_inputs_is_refused_though_the_sizes_of_both_are_read():
    z = torch.zeros(3)
    program = export(module_of(lambda self, h, c: h - c), (z, z), dynamic_shapes=[{0: Dim("n", min=3)}] * 2)
    with pytest.raises(lahar.UnsupportedError, match="a tensor of its own"):
        lahar.load(program)


@pytest.mark.parametrize("of_buffer", [False, True])
def test_views_that_pytorch_cannot_trace_again_are_refused_with_advice(of_buffer):
    module, h = module_of(lambda self, h, c: h.add_(1) * c + self.buffer, buffer=torch.zeros(2)), torch.zeros(2)
    with pytest.raises(lahar.UnsupportedError, match="a tensor of its own"):
        lahar.load(export(module, (h, (module.buffer if of_buffer else h).view(2))))


@strictness
def test_views_and_copies_serve_as_examples(strict):
    module, z = Weighted(), torch.zeros(2)
    examples = {
        "x": z,
        "first": z.view(2),
        "unused": z.detach(),
        "y": module.unused.clone(),
        "bias": module.weight.data,
    }
    x, first, y, bias = torch.randn(4, 2)
    feeds = {"x": x, "pair.0": first, "pair.1.y": y, "unused": z, "bias": bias}
    expected = module(x, [first, {"y": y}], unused=z, bias=bias).detach()
    np.testing.assert_allclose(
        run(exported_with(module, examples, strict=strict), **feeds)["output_0"], expected, atol=1e-5
    )


@strictness
def test_a_free_axis_has_the_name_of_its_dim_or_else_of_its_first_input(strict):
    batch, module = Dim("batch"), module_of(lambda self, x, y: (x + y[:, :1, None], y * 2))
    axes = {0: batch, 1: Dim.DYNAMIC, 2: 2 * Dim("half")}, {0: batch, 1: Dim("length")}
    program = export(module, (torch.ones(2, 3, 8), torch.ones(2, 5)), dynamic_shapes=axes, strict=strict)
    graph = lahar.load(program)
    assert [x.shape for x in graph.inputs.values()] == [("batch", "x.1", "2*half"), ("batch", "length")]
    assert graph.outputs["output_1"].shape == ("batch", "length")


def test_the_free_axes_of_a_saved_program_are_named_after_inputs(tmp_path):
    axes = {0: Dim("batch")}, {0: Dim("batch"), 1: Dim("length")}
    program = export(module_of(lambda self, x, y: x + y), (torch.ones(2, 1), torch.ones(2, 5)), dynamic_shapes=axes)
    assert [x.shape for x in lahar.load(saved(program, tmp_path)).inputs.values()] == [("x.0", 1), ("x.0", "y.1")]


@pytest.mark.parametrize("batch", [Dim("batch"), Dim.DYNAMIC], ids=["named", "unnamed"])
def test_a_module_that_counts_the_batch_only_to_index_it_shares_batches(batch, caplog):
    def forward(self, ids, mask):
        rows, columns = map(torch.arange, ids.shape)
        return self.table.expand(ids.shape[0], -1).gather(1, ids) * mask[rows[:, None], columns.flip(0)]

    module = module_of(forward, table=torch.randn(1, 9))
    items = [{"ids": torch.randint(9, (rows, 4)), "mask": torch.randn(rows, 4)} for rows in (2, 1, 3)]
    graph = lahar.load(export(module, (), items[0], dynamic_shapes={"ids": {0: batch}, "mask": {0: batch}}))
    with lahar.Runner(graph, "host") as runner:
        for item, outputs in zip(items, runner.stream(items), strict=True):
            np.testing.assert_allclose(outputs["output_0"], module(**item))
    assert "one at a time" not in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # PyTorch warns of its own code.
@pytest.mark.parametrize(("kind", "batch_first"), [("LSTM", True), ("GRU", False)])
def test_a_recurrent_layer_keeps_a_length_that_the_export_left_free(kind, batch_first):
    module = getattr(torch.nn, kind)(4, 8, 2, batch_first=batch_first, bidirectional=True).eval()
    with getattr(_patches, f"register_{kind.lower()}_while_loop_decomposition")():
        program = export(module, (torch.randn(3, 6, 4),), dynamic_shapes=[{0: Dim("a"), 1: Dim("b")}])
    x = torch.randn(5, 9, 4)
    np.testing.assert_allclose(run(program, input=x)["output_0"], module(x)[0].detach(), atol=1e-5)
