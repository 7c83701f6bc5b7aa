"""A converted checkpoint computes what transformers does."""

import numpy as np
import pytest
import torch

import lahar
from benchmarks.conversations import Conversation
from lahar.graphs.tracing.batching_proof import BatchAxes, batch_axes
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from lahar.text._graphs import checkpoints, graph_of
from lahar.text._repository import find
from tests.api.text.graphs.architectures import DECODERS, ENCODERS, POSITIONS, VOCABULARY, WINDOW, checkpoint

pytestmark = pytest.mark.no_device
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (3, 5 * WINDOW))


def cases(table, *quick):
    return [pytest.param(case, marks=[pytest.mark.slow] * (case not in quick)) for case in table]


def logits_in_pieces(graph, tokens, device="host"):
    """A prompt past the window, a token, a second prompt, and another token."""
    with lahar.Runner(graph, device) as runner:
        conversation = Conversation(runner)
        return np.concatenate([conversation.run(x.tolist()) for x in np.split(tokens, [14, 15, len(tokens) - 1])], 1)


@torch.no_grad()
def check_decoder(folder, model, device="host"):
    expected = model(input_ids=torch.tensor(TOKENS[:1]), use_cache=False).logits
    found = logits_in_pieces(graph_of(find(folder), "none"), TOKENS[0], device)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_everything_that_is_converted_has_a_case():
    assert {case.partition("/")[0] for case in DECODERS} == checkpoints.DECODERS
    assert {case.partition("/")[0] for case in ENCODERS} == checkpoints.ENCODERS
    ropes = {settings.get("rope_parameters", {}).get("rope_type", "default") for settings in DECODERS.values()}
    assert ropes == checkpoints.ROPE_TYPES


@pytest.mark.parametrize("case", cases(DECODERS, "gemma2"))
def test_a_decoder_gives_the_logits_of_transformers_past_its_window(tmp_path, case):
    check_decoder(tmp_path, checkpoint(tmp_path, case))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma3_text", "gpt2", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_weights_in_shards_give_those_logits_on_a_device(tmp_path, case, dtype):
    check_decoder(tmp_path, checkpoint(tmp_path, case, dtype=dtype, max_shard_size="50KB"), "vulkan")
    if dtype == torch.bfloat16:
        saved = sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
        assert graph_of(find(tmp_path), "none").constant_bytes < 1.1 * saved


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma3_text", "gpt2", "llama/biases", "phi3", "qwen3"])
def test_every_matrix_of_a_converted_decoder_is_quantised(tmp_path, case):
    model = checkpoint(tmp_path, case)
    graph = graph_of(find(tmp_path), None)
    assert not {"MatMul", "Gemm"} & {layer["op"] for layer in graph.dag.nodes.values()}
    with torch.no_grad():
        expected = model(torch.tensor(TOKENS[:1])).logits.numpy()
    assert np.corrcoef(logits_in_pieces(graph, TOKENS[0]).ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("case", "longest"), [("phi3/longrope", 40), ("llama/dynamic", POSITIONS)])
def test_a_rope_that_changes_past_some_length_ends_the_context_there(tmp_path, case, longest):
    checkpoint(tmp_path, case)
    graph = graph_of(find(tmp_path), "none")
    assert graph.metadata["context_length"] == str(longest)
    logits_in_pieces(graph, np.full(longest, 5))
    with pytest.raises(lahar.InputError, match=f"<= {longest}"):
        logits_in_pieces(graph, np.full(longest + 1, 5))


@torch.no_grad()
@pytest.mark.parametrize("case", cases(ENCODERS, "bert"))
def test_an_encoder_gives_the_hidden_states_of_transformers_with_its_rows_proven_apart(tmp_path, case):
    model = checkpoint(tmp_path, case, is_decoder=False)
    with lahar.Runner(graph_of(find(tmp_path), None), "host") as runner:
        for lengths in ([30, 17, 2], [1], [POSITIONS - 2]):
            mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
            ids = np.where(mask, np.resize(TOKENS, mask.shape), 1)
            feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
            if "token_type_ids" in runner.graph.inputs:
                feeds["token_type_ids"] = ids % model.config.type_vocab_size
            expected = model(**{name: torch.tensor(x) for name, x in feeds.items()}).last_hidden_state.numpy()
            np.testing.assert_allclose(runner.run(feeds)["last_hidden_state"][mask], expected[mask], atol=1e-4)
            traced = trace(Stage.of(runner.graph), {name: feeds[name].shape for name in runner.graph.inputs}, {})
            assert batch_axes(traced) == BatchAxes(dict.fromkeys(feeds, 0), {"last_hidden_state": 0})
