"""Decoding with a state: SmolLM2-135M beside llama.cpp and onnxruntime, and Whisper-tiny beside onnxruntime."""

from functools import partial

import numpy as np

import lahar
from benchmarks import exports, llama_cpp, peers, smollm2
from benchmarks.conversations import Conversation, Native, unrounded
from benchmarks.plans import planning_with
from benchmarks.timing import Unavailable, check, in_turns, report
from lahar.scheduler.planning.planner import Planner
from lahar.workers.commands import Dispatch

PROMPT = [1, 9690, 198, 2683, 359, 253, 5356]
TOKENS = 8
"""In each turn."""


def measure(device):
    for title, part in {
        "SmolLM2-135M, each export against onnxruntime's logits": agreement,
        "a token in 4 bits, at a short context": token,
        "long prompts in 4 bits": long_prompts,
        "eight conversations of unlike lengths, in 4 bits": conversations,
        "a token of Whisper-tiny": whisper,
    }.items():
        print(title, flush=True)
        try:
            part(device)
        except (ModuleNotFoundError, Unavailable) as reason:
            print(f"  left out: {reason}")


def past_of(present):
    return present.replace("present", "past_key_values")


def last_plan(work):
    """The last plan that `work` makes."""
    plans = []
    with planning_with(lambda *given, plan=Planner.plan: plans.append(plan(*given)) or plans[-1]):
        work()
    return plans[-1]


def tokens_of(conversation):
    return lambda: [conversation.run([100 + number]) for number in range(TOKENS)]


def agreement(device):
    for export in smollm2.EXPORTS:
        with lahar.Runner(unrounded(lahar.load(path := smollm2.exported(export))), device) as runner:
            ours, native = Conversation(runner), Native(path, exact=True)

            def decode(export=export, ours=ours, native=native):
                for tokens in (PROMPT, [284], [5646], [11173]):
                    check(export, ours.run(tokens), native.run(tokens), 1e-4)

            commands = [x for segment in last_plan(decode).segments for x in segment.commands]
        kernels = [x.kernel.name for x in commands if isinstance(x, Dispatch)]
        attention = [place for place, name in enumerate(kernels) if name.startswith("flash_")]
        report(f"{export}: dispatches a token", len(kernels), unit="")
        report(f"{export}: the same, over the layers", len(kernels) / smollm2.LAYERS, unit="")
        report(f"{export}: from one layer's attention to the next", np.diff(attention).mean(), at_most=6, unit="")


def token(device):
    with lahar.Runner(lahar.load(path := smollm2.exported("int4")), device) as runner:
        contenders = {"Lahar": Conversation(runner), "onnxruntime": Native(path)}
        for conversation in contenders.values():
            conversation.run(PROMPT)
            tokens_of(conversation)()
        times = in_turns({name: tokens_of(x) for name, x in contenders.items()}, 5)
        peak = runner.memory().device_peak
    times = {name: taken / TOKENS for name, taken in times.items()}
    report("peak device memory", peak / 2**20, at_most=128, unit=" MiB")
    for name, taken in times.items():
        report(name, taken * 1e3, unit=" ms")
    report("Lahar's time over onnxruntime's", times["Lahar"] / times["onnxruntime"], at_most=1.5)
    report("llama.cpp on Vulkan", (peer := llama_cpp.seconds_a_token(TOKENS, rounds=2)) * 1e3, unit=" ms")
    report("Lahar's speed over llama.cpp's", peer / times["Lahar"], at_least=5)


def long_prompts(device):
    tokens = np.random.default_rng(0).integers(0, smollm2.VOCABULARY, 512).tolist()
    tolerance = smollm2.int4_tolerance(device, 1e-3)
    with lahar.Runner(lahar.load(path := smollm2.exported("int4")), device) as runner:
        conversation, native = Conversation(runner), Native(path, exact=True)

        def prompt():
            conversation.reset()
            conversation.run(tokens)

        prompt()
        report("512 tokens, with every position's logits", taken := in_turns({"": prompt}, 3)[""], unit=" s")
        short = Conversation(runner)
        short.run(PROMPT)
        native.run(tokens)
        for _ in range(3):
            check("a long prompt", conversation.run(tokens), native.run(tokens), tolerance)
        plan = last_plan(lambda: check("a token after it", conversation.run([284]), native.run([284]), tolerance))
        tokens_of(short)()
        times = in_turns({"a short": tokens_of(short), "a 2,048-token": tokens_of(conversation)}, 5)
        cached = conversation.state.nbytes
    for name, each in times.items():
        report(f"a token at {name} context", each / TOKENS * 1e3, unit=" ms")
    report("its dispatches", plan.summary.dispatches, unit="")
    report("its arena, where any copy would lie", plan.summary.arena_bytes / 2**10, unit=" KiB")
    report("one of the cache's tensors", cached / 2 / smollm2.LAYERS / 2**10, unit=" KiB")
    peer = 512 * llama_cpp.seconds_a_token(prompt=512, rounds=1)
    report("llama.cpp on Vulkan, 512 tokens, the last position's logits", peer, unit=" s")
    report("Lahar's speed over llama.cpp's", peer / taken, at_least=5)


def conversations(device):
    graph, tolerance = lahar.load(smollm2.exported("int4")), smollm2.int4_tolerance(device, 1e-4)
    with lahar.Runner(graph, device) as alone, alone.load(graph, max_batch=8) as batching:
        talks = {runner: [Conversation(runner) for _ in range(8)] for runner in (alone, batching)}
        for runner in talks:
            for number, talk in enumerate(talks[runner]):
                talk.run(list(range(100, 110 + 17 * number)))

        def in_turn():
            return [talk.run([284]) for talk in talks[alone]]

        def together():
            futures = [batching.submit(talk.feeds([284]), state=talk.state) for talk in talks[batching]]
            return [future.result()["logits"] for future in futures]

        for _ in range(3):
            check("a batch", np.stack(together()), np.stack(in_turn()), tolerance)
        times = in_turns({"one at a time": in_turn, "with max_batch=8": together}, 15)
    for name, taken in times.items():
        report(name, 8 / taken, unit=" tokens a second")
    report("the gain", times["one at a time"] / times["with max_batch=8"], at_least=2.5)


def whisper(device):
    graph = lahar.load(path := exports.folder("whisper") / "decoder_with_past_model.onnx")
    random, session = np.random.default_rng(0), peers.cpu_session(path)
    heard = {name: random.standard_normal((1, 6, 1500, 64), np.float32) for name in graph.inputs if "encoder" in name}
    cache = {name: random.standard_normal((1, 6, 4, 64), np.float32) for name in graph.inputs if "decoder" in name}
    feeds = {"input_ids": np.array([[440]])}

    def native():
        logits, *presents = session.run(None, feeds | heard | cache)
        cache.update(zip(map(past_of, list(graph.outputs)[1:]), presents, strict=True))
        return logits

    with lahar.Runner(graph, device) as runner, runner.state(initial=cache) as state:
        ours = partial(runner.run, feeds | {name: runner.upload(x) for name, x in heard.items()}, state=state)
        for _ in range(4):
            check("Whisper", ours()["logits"], native(), 1e-4)
        contenders = {"Lahar": ours, "onnxruntime": native}
        times = in_turns({name: lambda x=x: [x() for _ in range(TOKENS)] for name, x in contenders.items()}, 7)
    for name, taken in times.items():
        report(name, taken / TOKENS * 1e3, unit=" ms")
    report("Lahar's time over onnxruntime's", times["Lahar"] / times["onnxruntime"], at_most=2)
