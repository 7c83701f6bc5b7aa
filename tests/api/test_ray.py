import sys
from contextlib import nullcontext
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import ray

import lahar
import lahar.ray
from lahar.workers.vulkan import discovery
from tests.answers import assert_close, normal
from tests.api.local_ray import on_local_ray
from tests.graphs.samples import graph_of

pytestmark = pytest.mark.no_device

W = normal(8, 3)
PRODUCT = graph_of(lambda b, x: b.Relu(x @ W), x=("batch", 8))

JOB = """
import os, pathlib, sys, time
import psutil
import lahar, lahar.ray

folder = pathlib.Path(sys.argv[1])

class Mortal(lahar.ray.Predictor):
    def __call__(self, batch):
        outputs = super().__call__(batch)
        (folder / f"{os.getpid()}.actor").touch()
        while len(list(folder.glob("*.actor"))) < 2:  # So that both have work, however slowly one starts.
            time.sleep(0.05)
        if 1100 in batch["id"] and not (folder / "killed").exists():
            (folder / "killed").touch()
            psutil.Process().kill()
        return outputs

ray.data.read_parquet(str(folder / "in.parquet")).repartition(target_num_rows_per_block=250).map_batches(
    Mortal,
    fn_constructor_args=(lahar.load(folder / "model.lahar"),),
    compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
    batch_size=50,
).write_parquet(str(folder / "out"))
"""


@pytest.mark.slow
def test_every_row_comes_out_once_and_right_though_an_actor_is_killed(tmp_path):
    x = normal(2000, 8)
    lahar.save(PRODUCT, tmp_path / "model.lahar")
    pyarrow.parquet.write_table(pyarrow.table({"id": range(2000), "x": x.tolist()}), tmp_path / "in.parquet")
    on_local_ray(JOB, tmp_path, home=tmp_path)
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("*.actor"))) >= 2
    rows = pyarrow.parquet.read_table(tmp_path / "out").sort_by("id").to_pydict()
    assert list(rows) == ["id", "y"]
    assert rows["id"] == list(range(2000))
    assert_close(np.float32(rows["y"]), np.maximum(x @ W, 0))


def cells(*rows):
    return np.fromiter(rows, object)


def test_rows_may_be_ragged_and_nested():
    predictor = lahar.ray.Predictor(graph_of(lambda b, x: -x, x=("batch", "length", 2)))
    rows = [normal(length, 2) for length in (3, 1, 3)]
    for got, row in zip(predictor({"x": cells(*(cells(*row) for row in rows))})["y"], rows, strict=True):
        assert_close(got, -row)


@pytest.mark.parametrize("batch", ["batch", 1])
def test_no_row_depends_on_its_batch(batch):
    predictor, x = lahar.ray.Predictor(graph_of(lambda b, x: x - b.ReduceMax(x), x=(batch, 4))), normal(5, 4)
    assert_close(predictor({"x": x}), {"y": x - x.max(1, keepdims=True)})


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"z": normal(2, 8)}, r"no column for input 'x'. The columns are \['z'\]"),
        ({"x": normal(2, 7)}, r"must have shape \(batch, 8\)"),
        ({"x": cells(normal(8), None)}, "column 'x' holds a null"),
        ({"x": cells(cells(normal(1), normal(2)))}, "unequal lengths"),
        ({"x": normal(2, 8), "y": np.arange(2)}, "output 'y' would overwrite the column"),
        (pyarrow.table({"x": [1]}), "Omit batch_format"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(batch, words):
    with pytest.raises(lahar.InputError, match=words):
        lahar.ray.Predictor(PRODUCT, "host")(batch)


def test_an_output_with_no_rows_is_refused():
    predictor = lahar.ray.Predictor(graph_of(lambda b, x: b.Transpose(x), x=("batch", 8)), "host")
    with pytest.raises(lahar.InputError, match="output 'y' must have the batch as its first axis"):
        predictor({"x": normal(2, 8)})


def test_a_vulkan_device_is_demanded_unless_another_is_named(monkeypatch, tmp_path):
    lahar.save(PRODUCT, path := tmp_path / "model.lahar")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    with pytest.raises(lahar.DeviceError, match="no Vulkan driver"):
        lahar.ray.Predictor(path)
    assert_close(lahar.ray.Predictor(path, "host")({"x": W.T})["y"], np.maximum(W.T @ W, 0))


def test_an_assigned_uuid_opens_that_device_and_no_other(monkeypatch):
    with discovery.instance() as instance:
        adapter = discovery.adapters(instance)[-1]
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [f"GPU-{UUID(adapter.uuid)}"])
    assert lahar.ray.Predictor(PRODUCT)._runner.device == adapter.name
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [f"GPU-{UUID(int=1)}"])
    with pytest.raises(lahar.DeviceError, match="there is no device 'GPU-0000"):
        lahar.ray.Predictor(PRODUCT, "auto")


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Feigns a node's GPUs, and gives the device that a predictor opens there when Ray assigns it `ids`."""

    def device(ids, vendor="Nvidia", names=(), kinds=(), asked="vulkan", **environment):
        variables = {"Nvidia": "CUDA_VISIBLE_DEVICES", "AMD": "HIP_VISIBLE_DEVICES", "Intel": "ONEAPI_DEVICE_SELECTOR"}
        for name, value in {variables[vendor]: "".join(map(str, ids)), "PATH": str(tmp_path), **environment}.items():
            monkeypatch.setenv(name, value)
        if names:
            lines = [f"echo 'GPU-{number:08x}, {name}'" for number, name in enumerate(names)]
            (tmp_path / "nvidia-smi").write_text("\n".join(["#!/bin/sh", *lines]))
            (tmp_path / "nvidia-smi").chmod(0o755)
        amdsmi = SimpleNamespace(
            amdsmi_init=list,
            amdsmi_shut_down=list,
            amdsmi_get_processor_handles=lambda: [0x3B, 0xC1],
            amdsmi_get_gpu_enumeration_info=lambda bus: {"hip_id": [0xC1, 0x3B].index(bus)},
            amdsmi_get_gpu_device_bdf="0000:{:02x}:00.0".format,
        )
        monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
        monkeypatch.setattr(ray, "get_gpu_ids", lambda: ids)
        monkeypatch.setattr(discovery, "instance", nullcontext)
        adapters = [SimpleNamespace(index=index, kind=kind) for index, kind in enumerate(kinds)]
        monkeypatch.setattr(discovery, "adapters", lambda _: adapters)
        monkeypatch.setattr(lahar.ray, "Runner", lambda graph, device: device)
        return lahar.ray.Predictor(PRODUCT, asked)._runner

    return device


@pytest.mark.parametrize(
    ("ids", "setting", "device"),
    [
        ([], {}, "vulkan"),
        (["GPU-8932f937-d72c"], {}, "GPU-8932f937-d72c"),
        ([1], {"names": ["L4", "L4"]}, "GPU-00000001"),
        ([1], {"names": ["L4", "L4"], "asked": "auto"}, "GPU-00000001"),
        ([1], {"names": ["L4", "L4"], "asked": "host"}, "host"),
        (["1"], {"names": ["L4", "A100"], "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "GPU-00000001"),
        ([0], {"vendor": "AMD"}, "0000:c1:00.0"),
        ([0], {"vendor": "Intel", "kinds": ["discrete", "software"]}, 0),
        ([0], {"kinds": ["integrated"]}, 0),
    ],
)
def test_the_gpu_that_ray_assigned_is_opened(node, ids, setting, device):
    assert node(ids, **setting) == device


@pytest.mark.parametrize(
    ("ids", "setting", "words"),
    [
        (["MIG-8932f937"], {}, "whole GPU"),
        ([1], {"names": ["L4", "A100"]}, "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        ([2], {"names": ["L4", "L4"]}, "lists only 2"),
        ([2], {"vendor": "AMD"}, "none with that index"),
        ([0], {"vendor": "AMD", "ROCR_VISIBLE_DEVICES": "1"}, "renumbers"),
        ([0], {"vendor": "Intel", "kinds": ["discrete", "integrated"]}, "Vulkan lists 2 GPUs"),
        ([1], {"vendor": "Intel", "kinds": ["discrete"]}, "no address"),
        ([0], {"kinds": ["software"]}, "Vulkan lists 0 GPUs"),
    ],
)
def test_a_gpu_that_cannot_be_told_is_not_guessed(node, ids, setting, words):
    with pytest.raises(lahar.DeviceError, match=words):
        node(ids, **setting)
