"""Checks a conversation's messages, and writes them out with the repository's chat template.

A template is a stranger's code, so it runs in jinja2's sandbox and is given only strings, lists and dicts. The
sandbox does not stop a loop, so each body that can be repeated first checks a deadline.
"""

import io
import json
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from lahar.graphs.errors import FormatError, InputError, LaharError, UnsupportedError
from lahar.text._repository import Repository

if TYPE_CHECKING:
    import jinja2

MOST_MESSAGES = 1 << 14
MOST_CHARACTERS = 1 << 22
"""In a prompt, or in a text to embed. That is about a million tokens."""

_MOST_SECONDS, _SECONDS_PER_MESSAGE = 1.0, 0.001
"""The CPU time that a template gets for a conversation, and what each message adds to that."""
_DEADLINE = "the deadline"
"""The name of a variable, which a template cannot set because of the space."""

Message = dict[str, str]


class Template:
    def __init__(self, repository: Repository, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` are spellings by name, such as `bos_token`, which the template gets as variables."""
        self._name, self.special_tokens = repository.name, special_tokens
        self.source = _find_source(repository)

    def render(self, messages: Sequence[Message]) -> str:
        """Returns the conversation's text, up to where the assistant's reply begins."""
        compiled, deadline = self._compiled, time.thread_time() + _MOST_SECONDS + _SECONDS_PER_MESSAGE * len(messages)
        variables = {**self.special_tokens, _DEADLINE: deadline, "tools": None, "documents": None}
        text = io.StringIO()
        try:
            for piece in compiled.generate(variables, messages=messages, add_generation_prompt=True):
                if text.tell() + len(piece) > MOST_CHARACTERS:
                    raise ValueError(f"its text is past the limit of {MOST_CHARACTERS:,} characters")
                text.write(piece)
            return text.getvalue()
        except LaharError:
            raise
        except Exception as error:  # A template can fail in any way that Python can.
            raise InputError(f"the chat template of {self._name!r} failed on these messages: {error}") from None

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        """The template, with the settings, functions and tags that transformers gives to those who write them."""
        from jinja2 import TemplateError, ext, nodes, parser, sandbox

        class Generation(ext.Extension):
            """The tag that shows a trainer which text is the assistant's. Here it only writes its body."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: parser.Parser) -> nodes.Node:
                line = next(parser.stream).lineno
                return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
        )
        environment.filters.update(tojson=_to_json, check_deadline=_check_deadline)
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        try:
            tree = environment.parse(self.source)
            check = nodes.ExprStmt(nodes.Filter(nodes.ContextReference(), "check_deadline", [], [], None, None))
            repeatable: list[Any] = list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)))
            for node in repeatable:
                node.body.insert(0, check)
            return environment.from_string(tree)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise FormatError(f"the chat template of {self._name!r} is not valid Jinja: {error}") from None


def _find_source(repository: Repository) -> str:
    found: Any = repository.text("chat_template.jinja")
    for file in ("tokenizer_config.json", "chat_template.json"):
        if not found and isinstance(contents := repository.json(file), dict):
            found = contents.get("chat_template")
    if not found:
        raise UnsupportedError(
            f"{repository.name!r} has no chat template, so it can continue a text but not chat. "
            "Try its instruction-tuned version, or put a chat_template.jinja in its folder."
        )
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    if not isinstance(source := found.get("default") if isinstance(found, dict) else found, str):
        raise FormatError(f"the chat_template of {repository.name!r} must be a string, or list one named 'default'")
    return source


def _check_deadline(variables: Mapping[str, Any]) -> None:
    if time.thread_time() > variables[_DEADLINE]:
        raise TimeoutError("it takes too long, and may loop without end")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter is meant for HTML, so it escapes `<` and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _format_now(format: str) -> str:
    return time.strftime(format)


def read_messages(messages: object) -> list[Message]:
    """Returns OpenAI's messages as dicts of strings, with each content's parts joined."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise InputError("messages must be a list of at least one message, such as {'role': 'user', 'content': 'Hi'}")
    if len(messages) > MOST_MESSAGES:
        raise InputError(f"messages has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}")
    read, characters = [], 0
    for index, message in enumerate(messages):
        read.append(_read_message(message, f"messages[{index}]"))
        if (characters := characters + sum(map(len, read[-1].values()))) > MOST_CHARACTERS:
            raise InputError(f"messages is past the limit of {MOST_CHARACTERS:,} characters")
    return read


def _read_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} must be a dict with a role and a content, not {type(message).__name__}")
    # Clients send a reply back with all of its unused fields, as None or as empty lists.
    fields = {key: value for key, value in message.items() if isinstance(value, str) or value}
    if message.get("role") == "assistant" and message.get("content") is None:
        fields["content"] = ""  # Clients turn a streamed reply that had no text into a null.
    if isinstance(parts := message.get("content"), list | tuple):
        texts = [_text_of(part, f"{where}.content[{n}]") for n, part in enumerate(parts)]
        if sum(map(len, texts)) > MOST_CHARACTERS:
            raise InputError(f"{where}.content is past the limit of {MOST_CHARACTERS:,} characters")
        fields["content"] = "".join(texts)
    for key, value in fields.items():
        if key not in ("role", "content") and not isinstance(value, str):
            raise InputError(f"{where}.{key} is not supported: a message can hold only text")
        check_text(value, f"{where}.{key}")
    if not fields.get("role"):
        raise InputError(f"{where}.role is missing. It is usually 'system', 'user' or 'assistant'")
    if "content" not in fields:
        raise InputError(f"{where}.content must be a string, or a list of parts of text")
    return fields


def _text_of(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InputError(f"{where} has the type {kind[:40]!r}, and only 'text' is supported")
    raise InputError(f"{where} must be a part of text, such as {{'type': 'text', 'text': 'Hi'}}")


def check_text(text: object, where: str) -> None:
    """Raises InputError unless this is a string that a tokenizer can take."""
    if not isinstance(text, str):
        raise InputError(f"{where} must be a string, not {type(text).__name__}")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{where} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where} is not valid Unicode: character {error.start} is the lone surrogate {text[error.start]!a}. "
            "Was it cut in the middle of an emoji, or read in the wrong encoding?"
        ) from None
