"""distilgpt2, a token at a time, beside plain NumPy."""

from itertools import islice

import lahar
from benchmarks import gpt2
from benchmarks.timing import in_turns, report
from examples.generate_text import decoder, generate

PROMPT, TOKENS = [464, 17516, 550, 587, 5897, 329], 20


def measure(device):
    print("distilgpt2, greedy decoding")
    weights = gpt2.weights()
    with lahar.Runner(decoder(weights), device) as runner:
        streams = {"NumPy": gpt2.generate(weights, PROMPT), "Lahar": generate(runner, PROMPT)}
        texts = {name: list(islice(stream, 3)) for name, stream in streams.items()}
        times = in_turns(
            {name: lambda name=name: texts[name].extend(islice(streams[name], TOKENS)) for name in texts}, 5
        )
    if texts["Lahar"] != texts["NumPy"]:
        raise SystemExit("Lahar's tokens differ from NumPy's")
    for name, time in times.items():
        report(name, TOKENS / time, unit=" tokens a second")
    report("Lahar's speed over NumPy", times["NumPy"] / times["Lahar"], at_least=0.5)
