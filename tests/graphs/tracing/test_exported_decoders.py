"""Recent decoders as `torch.onnx.export(dynamo=True)` writes them."""

import numpy as np
import pytest

import lahar
from benchmarks import exported_decoders, exports
from benchmarks.conversations import Conversation
from benchmarks.timing import Unavailable
from tests.answers import assert_close
from tests.graphs.samples import only_on

pytestmark = [pytest.mark.slow, pytest.mark.no_device, only_on("vulkan", "discrete")]


@pytest.fixture(params=exports.DECODERS)
def folder(request):
    try:
        return exports.folder(request.param)
    except Unavailable as reason:
        pytest.skip(str(reason))


def test_decoding_past_the_sliding_window_agrees_with_eager_pytorch(load, folder):
    eager, conversation = np.load(folder / "eager.npz"), Conversation(load(lahar.load(folder / "model.onnx")))
    pieces = np.split(eager["tokens"], range(5, len(eager["tokens"])))
    assert_close(np.concatenate([conversation.run(tokens) for tokens in pieces], 1), eager["logits"], 1e-4)


@pytest.mark.parametrize("folder", exports.PROMPT_DECODERS, indirect=True)
def test_prompts_through_experts_and_recurrent_layers_agree_with_eager_pytorch(load, folder):
    eager, runner = np.load(folder / "eager.npz"), load(lahar.load(folder / "model.onnx"))
    for length in (len(eager["tokens"]), 5):
        logits = runner.run({"input_ids": eager["tokens"][None, :length]})["logits"]
        assert_close(logits, eager["logits"][:, :length], 1e-4)


def test_conversations_share_a_batch_and_agree_with_onnxruntime(load, folder):
    runner = load(lahar.load(path := folder / "model.onnx"), max_batch=len(exported_decoders.LENGTHS), max_delay=0.2)
    pairs = exported_decoders.begun(runner, path)
    runs = [exported_decoders.checked_step(runner, pairs, token).runs for token in range(4)]
    assert runs[1:] == [1, 1, 1]
    for ours, native in pairs:
        assert_close(ours.state.arrays(), native.cache, 1e-4)


def test_a_batch_copies_no_cache(load, folder):
    runner = load(lahar.load(path := folder / "model.onnx"), max_batch=2, max_delay=0.2)
    pairs = exported_decoders.begun(runner, path, [1100, 900])
    *_, step = (exported_decoders.checked_step(runner, pairs, token) for token in range(3))
    assert step.runs == 1
    assert 0 < step.memory < pairs[0][1].cache["past_key_values.1.key"].nbytes
