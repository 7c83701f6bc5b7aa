"""Elementwise operators beside eager mode, at the numbers and the mixtures of types where they are most often wrong."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import lahar
from tests.api.torch.compiling import compiled
from tests.graphs.formats.aten.computing import assert_all_as_eager, cases, corners

OTHER_TYPES = torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int32, torch.int64, torch.bool


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = named(
    torch,
    """abs neg sign signbit floor ceil round trunc frac frexp angle exp exp2 expm1 log log2 log10 log1p sqrt rsqrt
    reciprocal erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh isnan isinf isfinite nan_to_num logit
    logical_not bitwise_not sigmoid square deg2rad""",
) | {f"power {n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, 5, -1, -2, -3, 0.5, -0.5, 1.7, 70)}
ACTIVATIONS = named(
    functional,
    """relu relu6 gelu silu mish hardswish hardsigmoid hardtanh leaky_relu elu selu celu softplus logsigmoid softsign
    hardshrink softshrink""",
)
BINARY = named(
    torch,
    """add sub mul div atan2 hypot copysign nextafter eq ne lt le gt ge isclose
    logical_and logical_xor bitwise_and bitwise_or bitwise_left_shift bitwise_right_shift pow xlogy heaviside""",
)
EXTREMES = named(torch, "maximum minimum fmax fmin clamp_min clamp_max")
"""Which of two zeros eager mode picks depends on their place in the tensor."""
DIVISIONS = named(torch, "floor_divide fmod remainder") | {"trunc": lambda x, y: x.div(y, rounding_mode="trunc")}


@cases([(torch.float32, "host")], OTHER_TYPES)
def test_functions_of_one_number(dtype, device):
    assert_all_as_eager(UNARY, corners(dtype), signed=True, device=device)


@cases([(torch.float32, "host")], OTHER_TYPES[:-1])
def test_activations(dtype, device):
    # With AVX-512, oneDNN's GELU of infinity is NaN.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_all_as_eager(ACTIVATIONS, corners(dtype), floor=0.05, device=device)


@cases([(torch.float32, "vulkan"), (torch.uint8, "host")], OTHER_TYPES)
def test_functions_of_two_numbers(dtype, device):
    assert_all_as_eager(BINARY, corners(dtype)[:, None], corners(dtype), signed=True, device=device)
    assert_all_as_eager(EXTREMES, corners(dtype)[:, None], corners(dtype), device=device)


@cases([], (torch.float32, *OTHER_TYPES))
def test_functions_that_pytorch_decomposes(dtype, device):
    functions = named(torch, "logaddexp logaddexp2 ldexp float_power") | named(torch.special, "xlog1py")
    functions |= named(functional, "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss")
    functions |= {f"lerp {w}": lambda x, y, w=w: torch.lerp(x, y, w) for w in (0, 0.3, 1)}
    functions |= {"addcmul": lambda x, y: x.addcmul(x, y, value=2), "entr": lambda x, y: torch.special.entr(x)}
    for name in [name for name in functions if "loss" in name]:
        functions[name] = partial(functions[name], reduction="none")
    x, y = torch.broadcast_tensors(corners(dtype)[:, None], corners(dtype))
    reference = torch.float32 if dtype == torch.float16 else None  # Eager mode's own steps overflow.
    assert_all_as_eager(functions, x.contiguous(), y.contiguous(), floor=1, reference=reference, device=device)


@cases([(torch.float32, "host"), (torch.int64, "host")], OTHER_TYPES[:-1])
def test_divisions(dtype, device):
    x = y = corners(dtype)
    if not dtype.is_floating_point:  # The lowest integer over -1 kills eager mode.
        x, y = x[x != torch.iinfo(dtype).min], y[y != 0]
    assert_all_as_eager(DIVISIONS | named(torch, "gcd lcm"), x[:, None], y, signed=True, device=device)


@cases([(torch.bfloat16, "host")], (torch.float32, *OTHER_TYPES))
def test_numbers_and_tensors_of_rank_0_are_promoted(dtype, device):
    operators = named(torch, "add sub mul div eq lt pow clamp_min bitwise_or") | {
        "where": lambda x, y: x.where(x > 1, y)
    }
    numbers = True, 3, 300, -1, 0.1, torch.tensor(0.1, dtype=torch.float64), torch.tensor(258)
    functions = {f"{name} {n!r}": lambda x, f=f, n=n: f(x, n) for name, f in operators.items() for n in numbers}
    assert_all_as_eager(functions, corners(dtype), device=device)


@cases([(torch.int64, "host")], (torch.float32, *OTHER_TYPES))
def test_casts_and_mixed_types(dtype, device):
    x = corners(dtype)
    x = x[x.abs() <= 100] if dtype.is_floating_point else x
    functions = {f"to {to}": lambda x, to=to: x.to(to) for to in (torch.float32, *OTHER_TYPES)}
    functions |= {f"plus {name}": lambda x, f=f: f(x) + x.flip(0) for name, f in functions.items()}
    assert_all_as_eager(functions, x, device=device)


def test_whole_powers_and_logarithms_are_exact():
    def function(n):
        return 2.0**n, torch.exp2(n), 10.0 ** n.clamp(0, 10), torch.log2(2.0**n), torch.log10(10.0 ** n.clamp(0, 10))

    n = torch.arange(-60.0, 60)
    torch.testing.assert_close(compiled(function)(n), function(n), rtol=0, atol=0)


def test_a_size_and_a_changing_number_are_operands():
    def function(x, top):
        return x / x.shape[0], x.clamp(max=top) * top, x.long() % x.shape[0], x > x.shape[0] / 2, x ** x.shape[0]

    torch.compiler.reset()
    fast = compiled(function, device="host")
    for size, top in ((3, 0.5), (4, 1.5), (5, 2.5), (3, 0.5)):
        x = torch.arange(size) * 1.5
        torch.testing.assert_close(fast(x, top), function(x, top))


@pytest.mark.parametrize("name", DIVISIONS)
def test_dividing_an_integer_by_zero_raises(name):
    torch.compiler.reset()
    with pytest.raises(lahar.InputError, match="divided by zero"):
        compiled(lambda x, y: DIVISIONS[name](x, y), device="host")(torch.tensor([1, 2]), torch.tensor([1, 0]))


@pytest.mark.parametrize("function", [lambda x: x.clamp(max=1e9), lambda x: x.masked_fill(x > 0, -1e9)])
def test_a_number_that_does_not_fit_is_refused(function):
    torch.compiler.reset()
    with pytest.raises(lahar.UnsupportedError, match="does not fit in float16"):
        compiled(function, device="host")(torch.ones(2).half())


def test_evenly_spaced_integers_are_eagers():
    def function(x):
        return [x + torch.linspace(*x_range, dtype=torch.int64) for x_range in [(4.3, 1, 50), (0, 2**25 + 1, 50)]]

    x = torch.zeros(50, dtype=torch.int64)
    fast = torch.compile(function, backend="lahar", fullgraph=True, options={"device": "vulkan", "fallback": False})
    torch.testing.assert_close(fast(x), function(x), rtol=0, atol=0)
