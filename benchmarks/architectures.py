"""Recent architectures beside onnxruntime's CPU path: a token of each decoder, and their new kinds of layer."""

import lahar
from benchmarks import dynamo_models, experts, exports, recurrences, sliding
from benchmarks.conversations import Conversation, Native, unrounded
from benchmarks.timing import Unavailable, check, in_turns, report

PROMPT, TOKENS = list(range(3, 35)), 8


def measure(device):
    for part in (decoders, experts.measure, sliding.measure, recurrences.measure, dynamo_models.measure):
        try:
            part(device)
        except Unavailable as reason:
            print(f"  left out: {reason}")


def decoders(device):
    print("A token of four layers in 4 bits, with a hidden size of 1,024", flush=True)
    for export in exports.WIDE_DECODERS:
        path, name = exports.folder(export) / "model.onnx", export.removeprefix("builder/").partition("-")[0]
        with lahar.Runner(graph := lahar.load(path), device) as runner, runner.load(unrounded(graph)) as in_floats:
            ours, native, exact = Conversation(runner), Native(path), Native(path, exact=True)
            checked = Conversation(in_floats)
            for tokens in (PROMPT, [5], [6], [7]):
                check(name, checked.run(tokens), exact.run(tokens))
                ours.run(tokens)
                native.run(tokens)
            contenders = {"Lahar": ours, "onnxruntime": native}
            times = in_turns(
                {who: lambda x=x: [x.run([n]) for n in PROMPT[:TOKENS]] for who, x in contenders.items()}, 15
            )
        report(name, times["Lahar"] / TOKENS * 1e3, unit=" ms")
        report("that over onnxruntime's", times["Lahar"] / times["onnxruntime"], at_most=2.5)
