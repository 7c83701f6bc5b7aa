"""A name or a folder leads to a model's files, or to a message that says what to give instead."""

import shutil

import pytest

import lahar
from lahar.text import _repository
from lahar.text._repository import find, names_repository
from tests.api.text.fake_hub import FakeHub
from tests.api.text.tiny import tiny_decoder, tiny_encoder, write_json

pytestmark = pytest.mark.no_device


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return FakeHub(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("files", "is_decoder"),
    [
        ({"config.json": {"architectures": ["LlamaForCausalLM"]}}, True),
        ({"config.json": {"architectures": ["GPT2LMHeadModel"]}}, True),
        ({"genai_config.json": {"model": {}}}, True),
        ({"config.json": {"model_type": "llama"}, "generation_config.json": {}}, True),
        ({"config.json": {"architectures": ["BertForMaskedLM"]}}, False),
        ({"config.json": {"architectures": None}}, False),
        ({"config.json": {"architectures": ["Qwen3ForCausalLM"]}, "modules.json": []}, False),
    ],
)
def test_its_own_files_say_whether_a_model_generates(tmp_path, files, is_decoder):
    write_json(tmp_path, files)
    assert find(tmp_path).is_decoder == is_decoder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"name": "日本"}', encoding=encoding)
    repository = find(tmp_path)
    assert repository.json("config.json") == {"name": "日本"}
    assert (repository.json("absent.json"), repository.text("absent.jinja")) == ({}, None)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"{", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b"[]", "must hold a JSON object"),
        (b'{"a": "\xff"}', "cannot read"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b" " * 200_001, "past the limit"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_named(tmp_path, monkeypatch, contents, message):
    monkeypatch.setattr(_repository, "LARGEST_TEXT_FILE", 200_000)
    (tmp_path / "config.json").write_bytes(contents)
    with pytest.raises(lahar.FormatError, match=message) as caught:
        find(tmp_path).json("config.json")
    assert "config.json" in str(caught.value)


def test_what_is_no_repository_gets_advice(hub, tmp_path):
    write_json(tmp_path / "nested", {"cpu/genai_config.json": {}})
    (tmp_path / "model.onnx").touch()
    for name, advice in {
        tmp_path / "model.onnx": "Give the folder",
        tmp_path / "nested": "such as its cpu",
        tmp_path / "absent": "neither a folder nor a name",
        "": "neither a folder nor a name",
        "owner/absent": "not a folder, and the hub did not give it: 404",
    }.items():
        with pytest.raises(lahar.FormatError, match=advice):
            find(name)
    with pytest.raises(lahar.InputError, match="not by a int"):
        find(3)


def test_gguf_gets_a_message_that_names_what_to_give_instead(hub):
    (folder := hub.served / "quantised").mkdir(parents=True)
    (folder / "model-Q4_0.gguf").write_bytes(b"GGUF")
    for name in (folder, folder / "model-Q4_0.gguf", "owner/quantised", "owner/x-GGUF", "hf.co/owner/x-GGUF:Q4_K_M"):
        with pytest.raises(lahar.FormatError, match=r"GGUF.*Give the repository that it was made from"):
            find(name)
    assert not hub.downloads


def test_a_repository_is_told_from_a_model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path, {"folder/file": 0})
    assert all(map(names_repository, ["folder", "owner/repo", "owner/v1.5@refs/pr/3", "hf://owner/repo", "x.gguf"]))
    assert not any(map(names_repository, ["folder/file", "models/x.onnx", "x.lahar", "hf://owner/repo/x.onnx", ""]))


def test_only_small_files_are_downloaded_and_the_hub_is_asked_once(hub):
    folder = tiny_encoder(hub.served / "tiny")
    (folder / "model.safetensors").touch()
    first = find("owner/tiny")
    assert {*hub.downloads} == {*first.files} - {"onnx/model.onnx", "model.safetensors"} > {"1_Pooling/config.json"}
    hub.requests = 0
    assert (find("owner/tiny"), hub.requests) == (first, 0)


def test_files_that_were_deleted_from_the_hubs_cache_are_downloaded_again(hub):
    tiny_decoder(hub.served / "tiny")
    shutil.rmtree(find("owner/tiny").folder)
    assert find("owner/tiny").json("config.json")


def test_without_the_hub_or_a_record_the_files_at_hand_serve_but_are_not_taken_for_all(hub, tmp_path):
    tiny_decoder(hub.served / "tiny")
    find("owner/tiny")
    shutil.rmtree(tmp_path / "lahar")
    hub.is_up = False
    with pytest.warns(UserWarning, match="did not answer.*no route"):
        assert "onnx/model.onnx" not in find("owner/tiny").files
    hub.is_up = True
    assert "onnx/model.onnx" in find("owner/tiny").files
