"""A repository's ONNX file is chosen by the precision asked for, and never gives another in silence."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import lahar
from benchmarks.conversations import Conversation
from lahar.text._graphs import graph_of
from lahar.text._graphs.quantization import precision_of
from lahar.text._repository import find
from tests.api.text.fake_hub import FakeHub
from tests.api.text.tiny import decoder_logits, decoder_model, encoder_model, tiny_decoder, tiny_encoder, write_json

pytestmark = pytest.mark.no_device


def copy_of(model):
    return onnx.load_from_string(model.SerializeToString())


def write_variant(path, kind):
    """By onnxruntime's own quantisers. Each file's metadata has its name."""
    helper.set_model_props(model := copy_of(decoder_model()), {"file": path.name})
    for constant in [node for node in model.graph.node if node.op_type == "Constant"]:
        model.graph.initializer.add().CopyFrom(constant.attribute[0].t)
        model.graph.initializer[-1].name = constant.output[0]
        model.graph.node.remove(constant)
    if kind == "int4":
        (quantizer := MatMulNBitsQuantizer(model, block_size=32)).process()
        model = quantizer.model.model
    onnx.save(model, path)
    if kind == "int8":
        quantize_dynamic(path, path, extra_options={"DefaultTensorType": TensorProto.FLOAT})


def repository_with(folder, files):
    (tiny_decoder(folder) / "onnx/model.onnx").unlink()
    for file, kind in files.items():
        write_variant(folder / file, kind)
    return folder


ALL = {"onnx/model.onnx": "none", "onnx/model_q4.onnx": "int4", "onnx/model_quantized.onnx": "int8"}


@pytest.mark.parametrize(
    ("files", "quantize", "chosen", "precision"),
    [
        (ALL, None, "onnx/model_q4.onnx", "int4"),
        (ALL, "none", "onnx/model.onnx", "none"),
        ({"model.onnx": "none", "onnx/model_quantized.onnx": "int8"}, None, "model.onnx", "int4"),
        ({"onnx/model_quantized.onnx": "int8"}, None, "onnx/model_quantized.onnx", "other"),
        ({"my export.onnx": "int4"}, "int4", "my export.onnx", "int4"),
    ],
)
def test_only_the_file_that_suits_is_downloaded(tmp_path, monkeypatch, files, quantize, chosen, precision):
    hub = FakeHub(tmp_path, monkeypatch)
    repository_with(hub.served / "tiny", files)
    graph = graph_of(find("owner/tiny"), quantize)
    assert [file for file in hub.downloads if file.endswith(".onnx")] == [chosen]
    assert (graph.metadata["file"], precision_of(graph)) == (chosen.rpartition("/")[2], precision)
    hub.is_up = False
    assert graph_of(find("owner/tiny"), quantize).metadata == graph.metadata


@pytest.mark.parametrize(("kind", "quantize"), [("int4", "none"), ("int8", "none"), ("int8", "int4")])
def test_a_file_of_another_precision_than_was_asked_for_is_refused(tmp_path, kind, quantize):
    with pytest.raises(lahar.UnsupportedError, match=f"model.onnx: it is already quantised, and not as '{quantize}'"):
        graph_of(find(repository_with(tmp_path, {"model.onnx": kind})), quantize)


def test_the_file_that_genai_config_names_comes_first(tmp_path):
    repository_with(tmp_path, {"model.onnx": "none", "phi.onnx": "int4"})
    write_json(tmp_path, {"genai_config.json": {"model": {"decoder": {"filename": "phi.onnx"}}}})
    assert graph_of(find(tmp_path), None).metadata["file"] == "phi.onnx"


def test_a_folder_with_only_genai_config_is_quantised_within_its_context(tmp_path):
    (tiny_decoder(tmp_path, context_length=16) / "config.json").unlink()
    write_json(tmp_path, {"genai_config.json": {"model": {"context_length": 16}}})
    assert precision_of(graph_of(find(tmp_path), None)) == "int4"


def test_external_data_is_downloaded_even_after_an_interruption(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path, monkeypatch)
    path = tiny_decoder(hub.served / "tiny") / "onnx/model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="any name", convert_attribute=True)
    find("owner/tiny").fetch("onnx/model.onnx")
    assert graph_of(find("owner/tiny"), "none").constant_bytes > 50_000
    assert hub.downloads[-1] == "onnx/any name"


def test_an_encoder_that_sentence_transformers_exported_gives_its_hidden_states(tmp_path):
    model = copy_of(encoder_model())
    model.graph.node[-1].output[0] = model.graph.output[0].name = "token_embeddings"
    onnx.save(model, tiny_encoder(tmp_path) / "onnx/model.onnx")
    assert list(graph_of(find(tmp_path), None).outputs) == ["last_hidden_state"]


def test_a_graph_for_another_task_says_how_to_export_it(tmp_path):
    paths = [make(tmp_path / make.__name__) / "onnx/model.onnx" for make in (tiny_decoder, tiny_encoder)]
    onnx.save(encoder_model(), paths[0])
    onnx.save(decoder_model(), paths[1])
    for path, advice in zip(paths, ["text-generation-with-past", "where an encoder takes"], strict=True):
        with pytest.raises(lahar.UnsupportedError, match=advice):
            graph_of(find(path.parent.parent), None)


def test_a_repository_without_a_usable_file_says_what_it_has(tmp_path):
    shutil.rmtree(tiny_decoder(tmp_path) / "onnx")
    for files, message in [((), "no weights"), (["pytorch_model.bin"], "pickle"), (["a.onnx", "b.onnx"], "a.onnx, b")]:
        write_json(tmp_path, dict.fromkeys(files))
        with pytest.raises(lahar.FormatError, match=message):
            graph_of(find(tmp_path), None)
    with pytest.raises(lahar.InputError, match="'int4' or 'none'"):
        graph_of(find(tmp_path), "q4")


def write_merged(folder, *, is_causal):
    """As optimum merges them: weights outside, and an If between the decoder for a prompt and that with a cache."""
    model = onnx.load(path := tiny_decoder(folder) / "onnx/model.onnx")
    constants = [node for node in model.graph.node if node.op_type == "Constant"]
    layers = [node for node in model.graph.node if node.op_type != "Constant"]
    first, later = (helper.make_graph(layers, name, [], model.graph.output) for name in ("first", "later"))
    attention = next(node for node in later.node if node.op_type == "GroupQueryAttention")
    attention.attribute.append(helper.make_attribute("causal", int(is_causal)))
    names = [output.name for output in model.graph.output]
    merged = helper.make_node("If", ["use_cache_branch"], names, then_branch=later, else_branch=first)
    inputs = [*model.graph.input, helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])]
    graph = helper.make_graph([*constants, merged], "merged", inputs, model.graph.output, model.graph.initializer)
    onnx.save(helper.make_model(graph, opset_imports=model.opset_import), path.with_name("decoder_model_merged.onnx"))
    expected = decoder_logits(folder, list(range(10, 20)))
    path.unlink()
    return expected


def test_a_merged_decoder_reads_a_second_prompt_and_can_be_quantised(tmp_path):
    expected = write_merged(tmp_path, is_causal=True)
    with lahar.Runner(graph_of(find(tmp_path), "none"), "host") as runner:
        conversation = Conversation(runner)
        found = [conversation.run(list(piece))[0] for piece in (range(10, 15), range(15, 20))]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-4)
    assert "MatMul" not in {layer["op"] for layer in graph_of(find(tmp_path), "int4").dag.nodes.values()}


def test_a_merged_decoder_that_lost_its_causal_mask_is_refused(tmp_path):
    write_merged(tmp_path, is_causal=False)
    with pytest.raises(lahar.UnsupportedError, match="wrong for several tokens"):
        graph_of(find(tmp_path), None)
