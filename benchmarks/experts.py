"""A layer of experts: what the ones that are not chosen cost, and a prompt beside onnxruntime's CPU path."""

from contextlib import ExitStack
from functools import partial
from itertools import cycle

import numpy as np

import lahar
from benchmarks.operator_cases import layer, normal, random, weights
from benchmarks.peers import cpu_session
from benchmarks.timing import check, in_turns, report
from lahar._runner import with_model
from lahar.scheduler.model import plans_of

HIDDEN, INNER, CHOSEN, BLOCK, PROMPT, TOKENS = 1024, 1024, 2, 32, 512, 16


def mixture(experts, quantized, hidden=HIDDEN, inner=INNER):
    """A layer as the builder writes it, for any number of tokens."""
    operands = []
    for columns, depth in (2 * inner, hidden), (hidden, inner):
        if quantized:
            codes = random(experts, columns).integers(256, size=(experts, columns, depth // 2), dtype=np.uint8)
            operands += [codes, weights(experts, columns, depth // BLOCK, scale=0.01), ""]
        else:
            operands += [weights(experts, columns, depth), ""]
    model, _ = layer(
        "QMoE" if quantized else "MoE",
        normal(1, hidden),
        normal(1, experts),
        *operands,
        domain="com.microsoft",
        k=CHOSEN,
        activation_type="swiglu",
        swiglu_fusion=1,
        normalize_routing_weights=1,
        **{"block_size": BLOCK} if quantized else {},
    )
    for x in model.graph.input:
        x.type.tensor_type.shape.dim[0].dim_param = "tokens"
    return model


def feeds_of(tokens, experts, seed=0, hidden=HIDDEN):
    draw = partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    return {"x0": draw((tokens, hidden)), "x1": draw((tokens, experts))}


def measure(device):
    for quantized in (True, False):
        print(f"{CHOSEN} chosen experts of {HIDDEN} × {INNER}, in {'4 bits' if quantized else 'float32'}", flush=True)
        with ExitStack() as stack:
            models = {experts: mixture(experts, quantized) for experts in (4, 32)}
            runners = {n: stack.enter_context(lahar.Runner(lahar.load(x), device)) for n, x in models.items()}
            session = cpu_session(models[32].SerializeToString())
            _token(runners, session)
            _prompt(runners[32], session)


def _token(runners, session):
    """Each token chooses anew, so a CPU's cache holds less of the larger stack."""

    def tokens(run, experts):
        feeds = cycle([feeds_of(1, experts, seed) for seed in range(64)])
        return lambda: [run(next(feeds)) for _ in range(TOKENS)]

    check("a token", runners[32].run(feeds_of(1, 32))["y0"], session.run(None, feeds_of(1, 32))[0], 1e-4)
    contenders = {experts: tokens(runner.run, experts) for experts, runner in runners.items()}
    times = in_turns(contenders | {"onnxruntime": tokens(partial(session.run, None), 32)}, 21)
    report("a token with 32 experts", times[32] / TOKENS * 1e3, unit=" ms")
    report("that over a token with 4", times[32] / times[4], at_most=1.3)
    report("that over onnxruntime's", times[32] / times["onnxruntime"])


def _prompt(runner, session):
    feeds = feeds_of(PROMPT, 32)
    check("a prompt", runner.run(feeds)["y0"], session.run(None, feeds)[0], 1e-4)
    times = in_turns({"Lahar": partial(runner.run, feeds), "onnxruntime": partial(session.run, None, feeds)}, 7)
    plans, _ = with_model(runner, lambda model: plans_of(model, feeds))
    report(f"a prompt of {PROMPT} with 32 experts", times["Lahar"] * 1e3, unit=" ms")
    report("that over onnxruntime's", times["Lahar"] / times["onnxruntime"])
    report("its stages", len(plans), at_most=1, unit="")
