"""`lahar chat`, from a pipe and on a terminal. The right replies come from onnxruntime."""

import io
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import pytest

from lahar import OutOfMemoryError, UnsupportedError
from lahar.text import TextModel
from tests.answers import printed_by, python
from tests.api.text import tiny

pytestmark = pytest.mark.no_device

TOKENIZER = tiny.byte_level_tokenizer()
OPTIONS = "--device", "host", "--quantize", "none", "--temperature", "0"
MAIN = "from lahar._cli.commands import main; main()"

SHOWING_TURNS = """
import sys, lahar.text

def chat(model, messages, chat=lahar.text.TextModel.chat, **options):
    print("roles:", *(message["role"] + "*" * bool(message["content"]) for message in messages), ".", file=sys.stderr)
    return chat(model, messages, **options)

lahar.text.TextModel.chat = chat
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.tiny_decoder(tmp_path_factory.mktemp("repository"), context_length=1 << 14)


def reply(folder, count, *turns):
    prompt = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    tokens = TOKENIZER.encode(f"{prompt}<|im_start|>assistant\n").ids
    for _ in range(count):
        tokens.append(int(tiny.decoder_logits(folder, tokens)[-1].argmax()))
    return TOKENIZER.decode(tokens[-count:])


@pytest.fixture
def piped(command_line, monkeypatch):
    def run(lines, *words):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines), "utf-8"))
        return command_line("chat", *words, *OPTIONS)

    return run


def test_one_reply_is_alone_on_standard_output(folder, command_line):
    process = command_line("chat", folder, *OPTIONS, "--max-tokens", 9, "--system", "nice", "--prompt", "Hello")
    assert (process.returncode, process.stdout) == (0, reply(folder, 9, ("system", "nice"), ("user", "Hello")) + "\n")


def test_the_seed_decides_the_reply(folder, command_line):
    words = "chat", folder, *OPTIONS, "--temperature", 1, "--max-tokens", 9, "--prompt", "Hello", "--seed"
    first, again, other = (command_line(*words, seed).stdout for seed in (1, 1, 2))
    assert first == again != other


def test_lines_from_a_pipe_are_one_conversation(folder, piped):
    process = piped(b"\xef\xbb\xbfHello\r\n\nthere \xff\n/bye\nunread\n", folder, "--max-tokens", 5)
    first = reply(folder, 5, ("user", "Hello"))
    second = reply(folder, 5, ("user", "Hello"), ("assistant", first), ("user", "there \ufffd"))
    assert (process.returncode, process.stdout) == (0, f"{first}\n{second}\n")


def test_a_conversation_that_outgrows_the_context_goes_on(tmp_path, piped):
    folder, first, second = tiny.tiny_decoder(tmp_path, context_length=90), "a" * 40, "b" * 40
    lines = f"{first}\n{second}\n{'c' * 99}\nd\n".encode()
    process = piped(lines, folder, "--max-tokens", 2, "--system", "nice")
    a, b = (reply(folder, 2, ("system", "nice"), ("user", line)) for line in (first, second))
    d = reply(folder, 2, ("system", "nice"), ("user", second), ("assistant", b), ("user", "d"))
    assert (process.returncode, process.stdout) == (1, f"{a}\n{b}\n{d}\n")
    forgetting, refusal = process.stderr.splitlines()
    assert "outgrown the model's context" in forgetting
    assert "left out" in refusal and "context of 90" in refusal


def test_a_templates_refusal_makes_it_forget_nothing(tmp_path, piped):
    refusal = "{% if messages[1:] and messages[-1].content == 'b' %}{{ raise_exception('not now') }}{% endif %}"
    folder = tiny.tiny_decoder(tmp_path, template=refusal + tiny.CHATML)
    process = piped(b"a\nb\nc\n", folder, "--max-tokens", 2)
    a = reply(folder, 2, ("user", "a"))
    c = reply(folder, 2, ("user", "a"), ("assistant", a), ("user", "c"))
    assert (process.returncode, process.stdout) == (1, f"{a}\n{c}\n")
    assert "not now" in process.stderr and "outgrown" not in process.stderr


def test_a_conversation_that_outgrows_the_memory_goes_on(folder, piped, monkeypatch):
    def chat(model, messages, **options):
        if len(messages) < 5:
            yield str(len(messages))
        if len(messages) > 1:
            raise OutOfMemoryError("it cannot fit")

    monkeypatch.setattr(TextModel, "chat", chat)
    process = piped(b"a\nb\nc\n", folder)
    assert (process.returncode, process.stdout) == (1, "1\n3\n3\n")
    assert "it cannot fit" in process.stderr and "outgrown the memory limit" in process.stderr


@pytest.mark.parametrize("said", ["", "half"])
def test_a_reply_that_ctrl_c_stops_ends_its_line(folder, piped, monkeypatch, said):
    def chat(model, messages, **options):
        if messages[-1]["content"] == "stop":
            yield from said
            signal.raise_signal(signal.SIGINT)
        yield "whole"

    monkeypatch.setattr(TextModel, "chat", chat)
    process = piped(b"stop\ngo\n", folder)
    assert (process.returncode, process.stdout) == (0, f"{said}\nwhole\n")


def test_ctrl_c_lets_the_spinner_start_and_stop(folder, piped, monkeypatch):
    steps = []

    @contextmanager
    def progress(doing):
        if doing == "Reading":
            signal.raise_signal(signal.SIGINT)
        try:
            yield
        finally:
            steps.append(doing)

    monkeypatch.setattr("lahar._cli.chat.progress", progress)
    process = piped(b"a\n", folder, "--max-tokens", 5)
    assert (process.returncode, process.stdout, steps) == (0, "\n", ["Loading", "Reading"])


def test_ctrl_c_that_a_finalizer_drops_still_stops_the_reply(folder, piped, monkeypatch):
    def chat(*_, **__):
        yield "a"
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        yield from "bcd"

    monkeypatch.setattr(TextModel, "chat", chat)
    assert piped(b"go\n", folder).stdout == "ab\n"


def test_an_error_of_several_lines_keeps_them(folder, command_line, monkeypatch):
    def chat(*_, **__):
        raise UnsupportedError("one\ntwo\x1b")

    monkeypatch.setattr(TextModel, "chat", chat)
    assert command_line("chat", folder, *OPTIONS, "--prompt", "Hi").stderr.endswith("Error: one\n  two\\x1b")


def test_a_mistake_is_a_short_message(folder, tmp_path, command_line):
    (tmp_path / "m.gguf").touch()
    for words, wanted in {
        (folder, "--top-p", 2): "top_p must be",
        (tiny.tiny_encoder(tmp_path / "encoder"),): "cannot chat",
        (tmp_path / "m.gguf",): "GGUF",
    }.items():
        process = command_line("chat", *words)
        assert (process.returncode, process.stdout) == (1, "")
        assert wanted in process.stderr


def test_a_missing_extra_gets_its_command(folder):
    process = python(f"import sys; sys.modules['tokenizers'] = None\n{MAIN}", "chat", folder)
    assert "pip install '.[text,convert]'" in process.stderr
    assert "Traceback" not in process.stderr


def test_a_piped_chat_imports_nothing_that_it_does_not_use(folder):
    script = "import sys; from lahar._cli.commands import app; app(standalone_mode=False); print(*sys.modules)"
    imported = printed_by(script, "chat", folder, *OPTIONS, "--prompt", "Hi", "--max-tokens", 1).split()
    imported = {*imported} - {*printed_by("import sys, typer; print(*sys.modules)").split()}  # An old one imports rich.
    assert imported & {"jinja2", "rich", "llguidance", "huggingface_hub", "starlette", "torch"} == {"jinja2"}


def test_a_reply_cannot_drive_a_terminal(folder, command_line, monkeypatch):
    pieces = ["\x1b]0;title\x07", "\x9b2J\r\n", "\tcafé 👩\u200d🚀\x08"]
    monkeypatch.setattr(TextModel, "chat", lambda *_, **__: (piece for piece in pieces))
    assert command_line("chat", folder, *OPTIONS, "--prompt", "Hi").stdout == "".join(pieces) + "\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = command_line("chat", folder, *OPTIONS, "--prompt", "Hi").stdout
    assert shown == "\\x1b]0;title\\x07\\x9b2J\n\tcafé 👩\u200d🚀\\x08\n"


@contextmanager
def started(folder, prelude="", **options):
    with subprocess.Popen([sys.executable, "-c", f"{prelude}\n{MAIN}", "chat", folder, *OPTIONS], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_closed_pipe_is_quiet(folder):
    with started(folder, **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)) as process:
        process.stdin.write(b"Hello\n")
        process.stdin.close()
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait(30)) == (b"", 1)


def test_with_a_pipe_ctrl_c_stops_a_reply_and_a_second_one_leaves(folder):
    with started(folder, SHOWING_TURNS, **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)) as process:
        process.stdin.write(b"Hello\n" * 3)
        process.stdin.close()
        assert process.stdout.read(1) and process.stderr.readline() == b"roles: user* .\n"
        process.send_signal(signal.SIGINT)
        assert process.stderr.readline() == b"roles: user* assistant* user* .\n"
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, b"")


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self._unread = descriptor, b""

    def type(self, keys):
        os.write(self._descriptor, keys)

    def read_until(self, wanted):
        while wanted not in self._unread:
            assert select.select([self._descriptor], [], [], 30)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        read, _, self._unread = self._unread.partition(wanted)
        assert b"Traceback" not in read
        return read


def test_on_a_terminal_ctrl_c_keeps_the_conversation_and_ctrl_d_leaves(folder):
    prelude = f"import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY)\n{SHOWING_TURNS}"
    beginning = "".join(filter(str.isalnum, reply(folder, 30, ("user", "Hello")))).encode("ascii", "ignore")
    ours, theirs = pty.openpty()
    modes = termios.tcgetattr(theirs)
    modes[3] = modes[3] & ~termios.ECHO | termios.NOFLSH  # So Ctrl-C neither adds to the output nor drops some.
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with (
        open(ours),
        open(theirs),
        started(folder, prelude, **ends, start_new_session=True, env=os.environ | {"TERM": "dumb"}) as process,
    ):
        terminal = Terminal(ours)
        terminal.read_until(b"\n> ")
        terminal.type(b"Hello\r")
        terminal.read_until(b"roles: user* .")
        for letter in beginning:
            terminal.read_until(bytes([letter]))
        terminal.type(b"\x03")
        terminal.read_until(b"\n> ")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2.2)  # Other commands are ended 2 s after Ctrl-C.
        terminal.type(b"\x03")
        terminal.read_until(b"/bye leaves.\r\n> ")
        terminal.type(b"More\r")
        terminal.read_until(b"roles: user* assistant* user* .\r\n")
        terminal.type(b"\x03")
        terminal.read_until(b"\n> ")
        terminal.type(b"\x04")
        assert process.wait(30) == 0
