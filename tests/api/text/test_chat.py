"""`lahar.text.load(…).chat`, beside onnxruntime decoding with no cache."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from tokenizers import Tokenizer

import lahar
from lahar.text import _model, _reply
from tests.answers import from_hub
from tests.api.text.tiny import END, decoder_logits, tiny_decoder, write_json

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def said(text):
    return [{"role": "user", "content": text}]


def greedy_reply(folder, text, count, context=256):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt, reply = tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n").ids, []
    count = min(count, context - len(prompt))
    while len(reply) < count and (token := int(decoder_logits(folder, prompt + reply)[-1].argmax())) != END:
        reply.append(token)
    return tokenizer.decode(reply)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def model(folder):
    with lahar.text.load(folder, quantize="none", device="vulkan") as model:
        yield model


def test_a_greedy_reply_is_onnxruntimes_whether_its_prompt_is_new_cached_or_read_in_chunks(folder, model, monkeypatch):
    monkeypatch.setattr(_reply, "CHUNK", 16)
    for text in ("Hello there!", "Hello there!", "Hello, and " + "the weather is nice. " * 4):
        assert "".join(model.chat(said(text), temperature=0, max_tokens=12)) == greedy_reply(folder, text, 12)


def test_a_seed_gives_the_same_reply_alone_and_in_a_batch(model, monkeypatch):
    def reply(seed):
        return "".join(model.chat(said("the user " * (seed % 3 + 1)), seed=seed, temperature=1.2, max_tokens=30))

    alone, sizes = [reply(seed) for seed in range(4)], []
    monkeypatch.setattr(model._runner._queue.dispatcher, "on_batch", lambda batch, _: sizes.append(len(batch)))
    with ThreadPoolExecutor(4) as threads:
        for _ in range(2):  # While the first round compiles, the threads drift apart.
            assert list(threads.map(reply, range(4))) == alone
    assert max(sizes) > 1
    assert len(set(alone)) == 4


def test_replies_without_a_seed_differ(model):
    assert len({"".join(model.chat(said("Hello"), temperature=2, max_tokens=20)) for _ in range(2)}) == 2


def test_a_stop_string_ends_the_reply_before_itself(folder, model):
    whole = greedy_reply(folder, "Hello", 30)
    stop = next(whole[at : at + 2] for at in range(4, len(whole)) if whole[at : at + 2].isascii())
    assert "".join(model.chat(said("Hello"), temperature=0, max_tokens=30, stop=stop)) == whole.partition(stop)[0]


def test_an_interruption_at_any_step_leaves_later_replies_right_and_no_state_open(folder, model, monkeypatch):
    """The run has ended and the state has advanced, but the reply has not heard."""
    expected, run = greedy_reply(folder, "one, two", 8), model._runner.run
    for fatal in range(4):
        steps = iter(range(fatal, -1, -1))

        def interrupted(*arguments, steps=steps, **keywords):
            outputs = run(*arguments, **keywords)
            if not next(steps):
                raise KeyboardInterrupt
            return outputs

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(model._runner, "run", interrupted)
            list(model.chat(said("one, two"), temperature=0, max_tokens=8))
        assert "".join(model.chat(said("one, two"), temperature=0, max_tokens=8)) == expected
    list(islice(model.chat(said("one, two"), temperature=0), 2))
    assert [x.open_slots for x in model._runner._queue.dispatcher.states.values()] == [set()]


@pytest.mark.no_device
def test_the_repository_gives_the_defaults_the_stop_token_and_the_context(tmp_path):
    folder = tiny_decoder(tmp_path, context_length=40, generation={"do_sample": False}, stop_bias=3.0)
    with lahar.text.load(folder, quantize="none", device="host") as model:
        for text in ("Hello", "the user", "nice"):
            assert "".join(model.chat(said(text))) == greedy_reply(folder, text, 99, context=40)
        with pytest.raises(lahar.InputError, match=r"the prompt has \d+ tokens.*context of 40"):
            model.chat(said("x" * 40))
        with pytest.raises(lahar.InputError, match="chat has no option 'temp'"):
            model.chat(said("Hello"), temp=1)
        with pytest.raises(lahar.InputError, match="cannot embed"):
            model.embed(["Hello"])
        unfinished = model.chat(said("Hello"))
        next(unfinished)
    unfinished.close()
    with pytest.raises(lahar.DisposedError):
        model.chat(said("Hello"))


@pytest.mark.no_device
def test_an_iterator_that_the_garbage_collector_ends_leaves_no_emptied_state_in_the_cache(folder):
    with lahar.text.load(folder, quantize="none", device="host") as model:
        cycle = [model.chat(said("Hello"), temperature=0)]
        cycle += [cycle, *islice(cycle[0], 3)]
        del cycle
        gc.collect()
        entries = model._decoder._prefixes._entries
        assert [entry.state.length for entry in entries] == [len(entry.tokens) for entry in entries] != []


@pytest.mark.no_device
def test_replies_that_outgrow_the_memory_together_wait_and_are_unchanged(folder, monkeypatch):
    """A reply does not wait for one that goes unread."""

    def reply(seed):
        return model.chat(said("Hello"), seed=seed, max_tokens=8)

    def run(feeds, state):
        if len(states := states_of_replies()) > 2 or (len(states) == 2 and not refused.count(2)):
            refused.append(len(states))
            raise lahar.OutOfMemoryError("it cannot fit")
        return usual(feeds, state=state)

    with lahar.text.load(folder, quantize="none", device="host") as model, ThreadPoolExecutor(4) as pool:
        alone, usual, refused = ["".join(reply(seed)) for seed in range(4)], model._runner.run, []
        (states_of_replies,) = [x.open_slots.copy for x in model._runner._queue.dispatcher.states.values()]
        monkeypatch.setattr(model._runner, "run", run)
        monkeypatch.setattr(_model, "PATIENCE", 0.2)
        unread = reply(1)
        assert ["".join(reply(0)), "".join(unread), refused] == [*alone[:2], [2]]
        monkeypatch.setattr(_model, "PATIENCE", 60)
        assert list(pool.map("".join, list(map(reply, range(4))))) == alone
        assert 4 in refused


@pytest.mark.no_device
def test_a_builders_folder_needs_only_its_own_config(tmp_path):
    """Its sampling leaves one token to choose, and one of its stop tokens is past any vocabulary."""
    folder = tiny_decoder(tmp_path, stop_bias=3.0)
    for name in ("config.json", "generation_config.json"):
        (folder / name).unlink()
    model = {"context_length": 256, "vocab_size": 320, "eos_token_id": [END, 2**40]}
    write_json(folder, {"genai_config.json": {"model": model, "search": {"do_sample": True, "top_k": 1}}})
    with lahar.text.load(folder, quantize="none", device="host") as model:
        assert "".join(model.chat(said("Hello"), max_tokens=20)) == greedy_reply(folder, "Hello", 20)
        assert json.loads("".join(model.chat(said("Hello"), schema={"type": "boolean"}))) in (True, False)


@pytest.mark.slow
def test_an_unquantised_greedy_reply_is_that_of_transformers():
    import transformers

    from_hub(SMOLLM2, "config.json")
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(SMOLLM2), []
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    with lahar.text.load(SMOLLM2, quantize="none") as model:
        for question in ("What is a volcano?", "Name one in 日本."):
            messages += said(question)
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            tokens = theirs.generate(**prompt, do_sample=False, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
            reply = "".join(model.chat(messages, temperature=0, max_tokens=40))
            assert reply == tokenizer.decode(tokens, skip_special_tokens=True)
            messages.append({"role": "assistant", "content": reply})
