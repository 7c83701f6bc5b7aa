"""A device holds equal weights once, whichever models they belong to, and never takes one weight for another."""

import gc
import shutil
import weakref

import numpy as np
import onnx
import pytest
import trio

import lahar
from lahar.graphs.cache import digests
from tests.answers import as_onnx, assert_close, normal
from tests.graphs.samples import graph_of, only_on

MIB = 1 << 20
A, B, C = (normal(256, 256, seed=seed) / 16 for seed in range(3))
X, EACH = normal(2, 256), A.nbytes


def products(*matrices):
    def layers(b, x):
        for matrix in matrices:
            x = x @ b.constant(matrix)
        return x

    return graph_of(layers, x=("n", 256))


def check(runner, *matrices):
    assert_close(runner.run({"x": X})["y"], np.linalg.multi_dot([X, *matrices]), 1e-4)


def used_by(runner):
    """The shared engine's other models are closed by now."""
    return runner.memory().used


def test_two_runners_of_one_graph_hold_one_copy_until_both_are_closed(load):
    first, second = load(graph := products(A, B)), load(graph)
    check(first, A, B)
    one = used_by(first)
    check(second, A, B)
    assert used_by(first) == one >= 2 * EACH
    first.close()
    assert used_by(second) == one
    check(second, A, B)
    second.close()
    assert used_by(load(graph)) == 0


def test_closing_a_model_frees_all_but_the_table_that_it_shares_and_nothing_is_compiled(load, traces):
    encoder, decoder = load(products(A, B, C)), load(products(B))
    check(encoder, A, B, C)
    check(decoder, B)
    assert used_by(encoder) == 3 * EACH
    traces.clear()
    encoder.close()
    check(decoder, B)
    assert used_by(decoder) == EACH
    assert not traces


async def test_a_closed_models_arrays_are_not_kept_for_one_that_shares_them():
    async with lahar.open_engine("host") as engine:
        graph = products(A)
        array, models = weakref.ref(*graph.constants.values()), [await engine.load(x) for x in (graph, products(A))]
        for model in models:
            await model.run({"x": X})
        models.pop(0).close()
        del graph
        await models[0].run({"x": X})
        gc.collect()
        assert array() is None


async def test_first_runs_at_the_same_moment_share_too(device):
    async with lahar.open_engine(device) as engine:
        models = [await engine.load(products(*each)) for each in ([A, B], [B, C], [A, B])]
        async with trio.open_nursery() as nursery:
            for model in models:
                nursery.start_soon(model.run, {"x": X})
        assert_close((await models[1].run({"x": X}))["y"], X @ B @ C, 1e-4)
        assert engine.memory().used == 3 * EACH


@only_on("host")
@pytest.mark.parametrize("place", [0, 256 * 128, -1])
def test_weights_of_one_name_that_differ_in_one_element_are_not_shared(load, place):
    (other := A.copy()).flat[place] = 1000
    graphs = products(A), products(other)
    assert list(graphs[0].constants) == list(graphs[1].constants)
    check(load(graphs[0]), A)
    check(load(graphs[1]), other)


@only_on("host")
def test_a_read_only_array_that_is_edited_after_all_gives_a_later_model_its_new_contents(load):
    (array := A.copy()).flags.writeable = False
    check(load(graph := products(array)), A)
    check(second := load(graph), A)
    assert used_by(second) == EACH
    array.flags.writeable = True
    array[0] = 5
    array.flags.writeable = False
    check(load(graph), array)
    check(load(products(array)), array)
    check(load(products(A)), A)


@pytest.mark.no_device
def test_the_copy_that_a_graph_takes_cannot_be_made_writeable():
    with pytest.raises(ValueError, match="WRITEABLE"):
        next(iter(products(A).constants.values())).flags.writeable = True


@only_on("host")
def test_an_array_that_was_freed_is_not_taken_for_the_one_at_its_address(load):
    keeper = load(products(A))
    check(keeper, A)
    for number in range(1, 12):
        (other := A.copy())[0] = number
        with load(products(other)) as runner:
            check(runner, other)


@only_on("vulkan")
def test_fp16_beside_fp32_gives_each_what_it_gives_alone(load):
    if "float16" not in load.target.widths:
        pytest.skip("this device has no fp16 storage")
    with load(graph := products(A, B), precision="fp16") as half:
        alone = half.run({"x": X})
    check(whole := load(graph), A, B)
    assert_close(load(graph, precision="fp16").run({"x": X}), alone, 0)
    assert used_by(whole) == 3 * EACH


def saved(graph, folder, kind):
    folder.mkdir()
    if kind == "lahar":
        lahar.save(graph, folder / "model")
    else:
        onnx.save(as_onnx(graph), folder / "model", save_as_external_data=kind == "external", location="weights")
    return folder / "model"


@only_on("host")
@pytest.mark.parametrize("kind", ["lahar", "onnx", "external"])
def test_a_file_that_is_loaded_twice_is_held_once_and_hashed_once(load, kind, tmp_path, monkeypatch):
    path = saved(graph_of(lambda b, x: x @ A + B[0, :16].repeat(16), x=("n", 256)), tmp_path / "own", kind)
    used, hashed, digest = [], [], digests._hash
    monkeypatch.setattr(digests, "_hash", lambda array: hashed.append(array.nbytes) or digest(array))
    for _ in range(2):
        assert_close((runner := load(lahar.load(path))).run({"x": X})["y"], X @ A + B[0, :16].repeat(16), 1e-4)
        used.append(used_by(runner))
        assert sum(hashed) // EACH == 1
    assert used[0] == used[1]


@only_on("host")
def test_a_file_that_is_written_over_gives_each_model_the_weights_that_it_loaded(load, tmp_path):
    (edited := A.copy())[0] = 5
    path, other = (saved(products(x), tmp_path / name, "lahar") for x, name in [(A, "own"), (edited, "other")])
    check(old := load(lahar.load(path)), A)
    shutil.copyfile(other, path)
    check(load(lahar.load(path)), edited)
    check(old, A)


@only_on("host")
def test_a_shared_weight_whose_file_has_changed_outlasts_the_model_that_uploaded_it(load, tmp_path):
    path = saved(products(B), tmp_path / "own", "lahar")
    check(first := load(products(A, B)), A, B)
    check(second := load(lahar.load(path)), B)
    path.write_bytes(b"")
    first.close()
    check(second, B)


def test_a_model_that_cannot_fit_does_not_keep_one_that_shares_part_of_it_from_running(device):
    with lahar.Runner(products(A, B, C), device, memory_limit=3 * EACH - 1) as large:
        with pytest.raises(lahar.OutOfMemoryError):
            large.run({"x": X})
        check(large.load(products(B)), B)


def test_a_refusal_names_every_model_that_holds_a_shared_weight():
    with lahar.Runner(graph := products(A, B), "host", memory_limit=MIB) as first:
        check(first, A, B)
        check(second := first.load(graph), A, B)
        with pytest.raises(lahar.OutOfMemoryError, match="524,288 held by the weights of model 1 and model 2"):
            first.upload(normal(MIB // 6))
        second.close()
        with pytest.raises(lahar.OutOfMemoryError, match=r"524,288 held by the weights of model 1\)"):
            first.upload(normal(MIB // 6))


@only_on("host")
def test_a_name_that_tracing_might_make_up_is_refused(load):
    with pytest.raises(lahar.GraphError, match="rename 'next/<lahar>x'"):
        load(graph_of(lambda b, x: {"next/<lahar>x": -x}, x=(2,)))
