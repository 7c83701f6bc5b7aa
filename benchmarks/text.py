"""A model by its name: what `lahar.text`, OpenAI's routes and `lahar chat` add to the bare runs, and how they start."""

import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import count

import lahar
from benchmarks import embeddings, llama_cpp, perplexity
from benchmarks.conversations import Conversation
from benchmarks.serving import serving
from benchmarks.timing import Unavailable, in_turns, report
from lahar.text._graphs import graph_of
from lahar.text._repository import find
from lahar.text._tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = [{"role": "user", "content": "Tell me a long story about a volcano."}]
TOKENS, ROUNDS, CLIENTS, LONG_PROMPT = 32, 15, 8, 1500
FULL_WIDTH = "LP_NATIVE_VECTOR_WIDTH", "MESA_SHADER_CACHE_DIR"
SAMPLING = {
    "a temperature": {"temperature": 0.7},
    "every filter and penalty": {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.02, "presence_penalty": 0.2},
    "top-p alone": {"temperature": 0.7, "top_p": 0.9},
}


def measure(device):
    print(f"{MODEL} in 4 bits")
    with lahar.text.load(MODEL, device=device) as model, serving(f"smol={MODEL}", "--device", device) as server:
        tokens(model, server, device)
        clients(server)
        second_turn(model)
    start(device)
    embeddings.measure(device)
    perplexity.measure(device)


def tokens(model, server, device):
    """The time from a reply's first token to its last. The bare runs take turns with `chat` token by token."""
    prompt = Tokenizer(find(MODEL)).encode_chat(STORY)
    with lahar.Runner(graph_of(find(MODEL), None), device) as runner:
        bare = partial(bare_runs, Conversation(runner), prompt)
        for name, options in SAMPLING.items():
            options = {**options, "seed": 1, "max_tokens": TOKENS}
            chat, http = partial(model.chat, STORY, **options), partial(streamed, server, options)
            if "".join(chat()) != "".join(http()):
                raise SystemExit("one seed gave two replies")
            after_the_first(bare())
            rounds = [
                [*after_the_first(bare(), chat()), *after_the_first(bare()), *after_the_first(http())]
                for _ in range(ROUNDS)
            ]
            report("a bare run with a state", statistics.median(x[2] for x in rounds) / (TOKENS - 1) * 1e3, unit=" ms")
            report(f"chat with {name}, over that", statistics.median(x[1] / x[0] for x in rounds), at_most=1.1)
            report("the same through HTTP, streamed", statistics.median(x[3] / x[2] for x in rounds), at_most=1.2)


def bare_runs(conversation, prompt):
    conversation.reset()
    yield conversation.run(prompt)
    for token in range(1, TOKENS):
        yield conversation.run([token])


def after_the_first(*replies):
    """Returns the time that each reply spends on all but its first piece."""
    spent = dict.fromkeys(replies, 0.0)
    unfinished = [reply for reply in replies if next(reply) is not None]
    while unfinished:
        reply, began = unfinished.pop(0), time.perf_counter()
        unfinished += [reply] * (next(reply, None) is not None)
        spent[reply] += time.perf_counter() - began
    return list(spent.values())


def streamed(server, options):
    """Yields a reply's pieces, and checks that it has all the tokens that it is counted for."""
    body = {"model": "smol", "messages": STORY, "stream": True, "stream_options": {"include_usage": True}, **options}
    with closing(HTTPConnection(server.address)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                yield from filter(None, (choice["delta"].get("content") for choice in chunk["choices"]))
    if chunk["usage"]["completion_tokens"] != TOKENS:
        raise SystemExit(f"a reply ended after {chunk['usage']['completion_tokens']} of {TOKENS} tokens")


def clients(server):
    def ask(seed):
        return "".join(streamed(server, {"temperature": 0.7, "seed": seed, "max_tokens": TOKENS}))

    with ThreadPoolExecutor(CLIENTS) as threads:
        ways = {
            "in turn": lambda: list(map(ask, range(CLIENTS))),
            "at once": lambda: list(threads.map(ask, range(CLIENTS))),
        }
        same = sum(map(str.__eq__, *(way() for way in ways.values())))
        in_turns({"warm": ways["at once"]}, rounds=3)
        times = in_turns(ways, rounds=3)
    report(f"{CLIENTS} clients at once", CLIENTS * TOKENS / times["at once"], unit=" tokens a second")
    report("  over one at a time", times["in turn"] / times["at once"], at_least=2.5)
    report(f"  of their {CLIENTS} replies, those that are as they are alone", same, at_least=CLIENTS, unit="")


def second_turn(model):
    """Each round's conversation begins with another number, so that it shares next to nothing with the last."""
    tokenizer, times = Tokenizer(find(MODEL)), []
    for number in range(4):
        messages = [{"role": "user", "content": str(number)}]
        for day in count(1):
            messages[0]["content"] += f" On day {day} the mountain was quiet, and the river ran clear."
            if len(tokenizer.encode_chat(messages)) >= LONG_PROMPT:
                break
        for question in ("And how was the river?", ""):
            began, pieces = time.perf_counter(), model.chat(messages, temperature=0.7, seed=1, max_tokens=16)
            reply = next(pieces)
            times.append(time.perf_counter() - began)
            messages += [
                {"role": "assistant", "content": reply + "".join(pieces)},
                {"role": "user", "content": question},
            ]
    first, second = statistics.median(times[2::2]), statistics.median(times[3::2])
    report(f"the first token after {LONG_PROMPT:,}", first * 1e3, unit=" ms")
    report("  that of the second turn, over it", second / first, at_most=0.1)


def start(device):
    def finish(command, environment=None):
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    ours = sys.executable, "-m", "lahar", "chat", MODEL, "--prompt", "hi", "--max-tokens", "1", "--device", device
    contenders = {"lahar chat": partial(finish, ours)}
    try:
        theirs = llama_cpp.program("llama-completion"), "-m", llama_cpp.real_model(), "-p", "hi", "-n", "1"
        command, environment = llama_cpp.on_the_first_device(*theirs, "-ngl", "99", "-st", "--no-warmup")
        # llama.cpp gets lavapipe's default width, since it crashes at AVX-512's.
        environment = {name: x for name, x in environment.items() if name not in FULL_WIDTH}
        finish(command, environment)
        contenders["llama.cpp"] = partial(finish, command, environment)
    except (Unavailable, subprocess.CalledProcessError) as reason:
        print(f"  llama.cpp: {reason}")
    in_turns(contenders, rounds=2)
    times = in_turns(contenders, rounds=7)
    for name, taken in times.items():
        report(f"{name}, cached, for one token", taken, unit=" s")
    if "llama.cpp" in times:
        report("  Lahar's time over llama.cpp's", times["lahar chat"] / times["llama.cpp"], at_most=1)
