"""`lahar.load` of an exported program gives an ordinary graph."""

import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.export import Dim, export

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
    ("branch", "size", "good", "bad", "saved"),
    [
        (lambda n: n > 4, Dim("n", min=5), 9, 3, False),
        (lambda n: n < 8, Dim("n", max=7), 1, 8, True),
        (lambda n: n % 2 == 0, Dim.AUTO, 10, 9, False),
        (lambda n: n % 2 == 0, Dim.AUTO, 10, 9, True),
        (lambda n: n % 2 == 0, 2 * Dim("half"), 10, 9, False),
    ],
)
def test_a_size_that_would_take_another_branch_is_refused(branch, size, good, bad, saved, tmp_path):
    module = module_of(lambda self, x: x + x.shape[0] // 2 if branch(x.shape[0]) else -x)
    program = export(module, (torch.ones(6),), dynamic_shapes=[{0: size}])
    if saved:
        torch.export.save(program, tmp_path / "branch.pt2")
        program = torch.export.load(tmp_path / "branch.pt2")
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
