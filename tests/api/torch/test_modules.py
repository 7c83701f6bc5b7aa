"""Modules of `torch.nn` whose operators Lahar keeps whole, beside eager mode."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional
from torch.testing import assert_close

import lahar
from tests.api.torch.compiling import assert_as_eager, compiled

pytestmark = pytest.mark.no_device


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_a_transformer_layer_takes_its_masks(activation, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first).eval()

    def function(x, padding, causal):
        attention = layer.self_attn(x, x, x, key_padding_mask=padding)
        return layer(x), layer(x, causal), layer(x, src_key_padding_mask=padding), attention

    padding = torch.tensor([[False, False, True], [False] * 3, [True] * 3])
    arguments = torch.randn(3, 3, 8), padding, nn.Transformer.generate_square_subsequent_mask(3)
    assert_close(compiled(function)(*arguments), function(*arguments), equal_nan=True)


def test_attention_broadcasts_its_mask_and_gives_zeros_for_a_query_that_sees_nothing():
    def function(q, k, v, rows):
        attend = functional.scaled_dot_product_attention
        grouped = attend(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)
        return attend(q, k, v, rows), attend(q, k, v, rows.log(), scale=0.0), grouped, attend(q[0], k[0], v[0], rows)

    q, (k, v) = torch.randn(2, 2, 3, 8), torch.randn(2, 2, 2, 5, 8)
    assert_as_eager(function, (q, k, v, torch.tensor([[True], [False], [True]])))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.GRU(3, 4, bias=False),
        lambda: nn.GRU(3, 4, num_layers=2),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    ],
)
def test_an_exported_recurrent_layer_takes_any_batch(layer):
    layer = layer().eval()
    shapes = [{int(not layer.batch_first): Dim.DYNAMIC}]
    graph, x = lahar.load(export(layer, (torch.randn(5, 5, 3),), dynamic_shapes=shapes)), torch.randn(5, 7, 3)
    x = x.transpose(0, 1) if layer.batch_first else x
    with lahar.Runner(graph, "vulkan") as runner:
        outputs = runner.run({"input": x.numpy()})
    for got, expected in zip(outputs.values(), torch.utils._pytree.tree_leaves(layer(x)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_each_run_of_rows_is_multiplied_by_its_own_expert():
    x, experts = torch.randint(-3, 4, (7, 16)).bfloat16(), torch.randint(-3, 4, (3, 16, 8)).bfloat16()
    calls = [(x, experts, torch.tensor(ends, dtype=torch.int32)) for ends in ([2, 2, 7], [0, 7, 7])]
    assert_as_eager(lambda x, experts, ends: functional.grouped_mm(x, experts, offs=ends), *calls)
