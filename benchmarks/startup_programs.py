"""What `startup.py` times: `python -m benchmarks.startup_programs FUNCTION RESULT.npz FEEDS.npz ARGUMENT…`.

Each imports only what a user's script would. It returns the time of its first answer, that answer, and what else it
has measured, all of which is saved for the parent to check.
"""

import sys
import time

import numpy as np


def on_lahar(feeds, path, device):
    import lahar

    with lahar.Runner(lahar.load(path), device) as runner:
        given = {name: x for name, x in feeds.items() if not name.startswith("past")}
        outputs = runner.run(given, state=runner.state() if len(given) < len(feeds) else None)
        return {"answered": time.time(), "answer": next(iter(outputs.values())), "package": lahar.__file__}


def on_onnxruntime(feeds, path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, feeds)
    return {"answered": time.time(), "answer": outputs[0]}


def on_ncnn(feeds, *files):
    from benchmarks.peers import ncnn_loaded

    run = ncnn_loaded(files, feeds)
    answer = run()
    return {"answered": time.time(), "answer": answer}


def through_torch(feeds, kind, repository, device):
    """Also gives the seconds since `torch.compile`, and those spent in Lahar: its import, back end and function."""
    import torch
    import transformers

    in_lahar = []

    def timed(function):
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            in_lahar.append(time.perf_counter() - start)
            return result

        return call

    def compile_graph(graph, examples):
        from lahar._torch.backend import backend

        return timed(backend(graph, examples, {"device": device, "fallback": False}))

    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()
    given, start = {name: torch.from_numpy(x) for name, x in feeds.items()}, time.time()
    with torch.no_grad():
        answer = torch.compile(model, backend=timed(compile_graph), fullgraph=True)(**given)[0]
    answered = time.time()
    return {"answered": answered, "answer": answer.numpy(), "compiling": answered - start, "in_lahar": sum(in_lahar)}


def reply(feeds, path, device, length):
    """Decodes greedily. Gives the tokens that it fed after the prompt, the seconds for each, and the last logits."""
    import lahar
    from benchmarks.conversations import Conversation

    with lahar.Runner(lahar.load(path), device) as runner:
        conversation, tokens, seconds = Conversation(runner), [], []
        logits, answered = conversation.run(feeds["input_ids"][0].tolist()), time.time()
        for _ in range(int(length)):
            tokens.append(int(logits[0, -1].argmax()))
            start = time.perf_counter()
            logits = conversation.run(tokens[-1:])
            seconds.append(time.perf_counter() - start)
    return {"answered": answered, "answer": logits[0, -1], "tokens": tokens, "token_seconds": seconds}


if __name__ == "__main__":
    function, result, feeds, *arguments = sys.argv[1:]
    np.savez(result, **globals()[function](dict(np.load(feeds)), *arguments))
