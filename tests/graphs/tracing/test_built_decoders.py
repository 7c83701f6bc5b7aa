"""Recent decoders as onnxruntime-genai's builder writes them, in float32 and in 4 bits."""

import numpy as np
import pytest

import lahar
from benchmarks import exported_decoders, exports
from benchmarks.conversations import Conversation, Native, unrounded
from benchmarks.timing import Unavailable
from tests.answers import assert_close
from tests.graphs.samples import only_on

pytestmark = [pytest.mark.slow, pytest.mark.no_device]

WINDOW = 8
"""The builder's Mistral has no sliding window, so it follows PyTorch only so far."""


def path_of(export):
    try:
        return exports.folder(export) / "model.onnx"
    except Unavailable as reason:
        pytest.skip(str(reason))


@only_on("vulkan")
@pytest.mark.parametrize("export", exports.BUILT_DECODERS)
def test_prompts_and_tokens_agree_with_onnxruntime_and_with_eager_pytorch(load, export):
    eager = np.load((path := path_of(export)).with_name("eager.npz"))
    pieces = [x.tolist() for x in np.split(eager["tokens"], [11, 12, 13, 26, 27, 28, 29])]
    logits, expected = (
        np.concatenate([each.run(tokens) for tokens in pieces], 1)
        for each in (Conversation(load(unrounded(lahar.load(path)))), Native(path, exact=True))
    )
    assert_close(logits, expected, 1e-4)
    if export.endswith("fp32"):
        end = WINDOW if "mistral" in export else None
        exporters_error = abs(expected - eager["logits"])[:, :end].max()
        assert exporters_error < 0.005  # The builder gives Gemma the exact GELU, where PyTorch has the tanh form.
        assert abs(logits - eager["logits"])[:, :end].max() < exporters_error + 2e-4


@only_on("vulkan", "discrete")
@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt_oss", "lfm2_moe", "qwen3_5_moe"])
def test_conversations_share_a_batch(load, architecture):
    path = path_of(f"builder/{architecture}-int4")
    runner = load(unrounded(lahar.load(path)), max_batch=len(exported_decoders.LENGTHS), max_delay=0.2)
    pairs = exported_decoders.begun(runner, path, exported_decoders.LENGTHS[1:])
    runs = [exported_decoders.checked_step(runner, pairs, token).runs for token in range(4)]
    assert runs[1:] == [1, 1, 1]
