"""A checkpoint that is not known to convert is refused by name, and none gets to run its own code."""

import json
import logging

import pytest
import safetensors.torch
import torch

import lahar
from lahar.text._graphs import checkpoints, graph_of
from lahar.text._repository import find
from tests.api.text.fake_hub import FakeHub
from tests.api.text.graphs.architectures import checkpoint
from tests.api.text.tiny import write_json

pytestmark = pytest.mark.no_device
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "decoder 'mamba' is not among"),
        ({"model_type": "bert"}, "decoder 'bert' is not among"),
        ({"model_type": "deberta", "architectures": []}, "encoder 'deberta' is not among"),
        ({"model_type": "mine", "auto_map": {}}, "own code is never run"),
        ({"rope_scaling": {"type": "mrope"}}, "rope scaling 'mrope'"),
        ({"text_config": {"rope_parameters": {"full_attention": {"rope_type": "new"}}}}, "rope scaling 'new'"),
        ({"is_causal": False}, "is_causal"),
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_what_is_unchecked_is_refused_before_its_weights_are_downloaded(tmp_path, monkeypatch, changes, named):
    hub = FakeHub(tmp_path, monkeypatch)
    write_json(hub.served / "tiny", {"config.json": LLAMA | changes, "model.safetensors": 0})
    with pytest.raises(lahar.UnsupportedError, match=named):
        graph_of(find("owner/tiny"), None)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("package", ["transformers", "absent"])
def test_an_old_or_missing_package_gets_its_pip_command(tmp_path, monkeypatch, package):
    write_json(tmp_path, {"config.json": LLAMA, "model.safetensors": 0})
    monkeypatch.setattr(checkpoints, "OLDEST", {package: (99, 0)})
    with pytest.raises(lahar.UnsupportedError, match=rf"needs {package} 99.0 .*pip install '\.\[convert\]'"):
        graph_of(find(tmp_path), None)


@pytest.mark.parametrize("shard", ["pytorch_model.bin", "../outside.safetensors", "absent.safetensors"])
def test_an_index_may_name_only_safetensors_files_of_its_own(tmp_path, shard):
    files = {"config.json": LLAMA, "model.safetensors.index.json": {"weight_map": {"w": shard}}}
    write_json(tmp_path / "model", files | {"pytorch_model.bin": 0, "../outside.safetensors": 0})
    with pytest.raises(lahar.FormatError, match="no safetensors file of its own"):
        graph_of(find(tmp_path / "model"), None)


def test_weights_that_do_not_fit_are_never_made_up(tmp_path):
    checkpoint(tmp_path, "llama")
    weights = safetensors.torch.load((path := tmp_path / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    for changed in (weights, weights | {"model.norm.weight": torch.ones(3)}):
        safetensors.torch.save_file(changed, path)
        with pytest.raises(lahar.FormatError, match=r"does not fit its config\.json, as in model\.norm\.weight"):
            graph_of(find(tmp_path), None)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(lahar.FormatError, match="transformers cannot load"):
        graph_of(find(tmp_path), None)


def test_a_conversion_runs_no_code_of_the_repository_and_reports_only_to_the_log(tmp_path, capfd, caplog):
    checkpoint(folder := tmp_path / "model", "llama", num_hidden_layers=1)
    (folder / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (folder / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own_code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    write_json(folder, {"config.json": json.loads((folder / "config.json").read_text()) | own_code})
    capfd.readouterr()
    with caplog.at_level(logging.INFO, "lahar.progress"):
        graph_of(find(folder), None)
    assert not (tmp_path / "ran").exists()
    assert "converting it" in caplog.text and capfd.readouterr() == ("", "")
