"""Finds a model's files, in a folder or in a repository on the Hugging Face Hub.

The hub is asked about a name once. Lahar's cache then records the commit, its list of files and where they lie, so a
later start needs neither the network nor huggingface_hub.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lahar.graphs.cache import disk
from lahar.graphs.errors import FormatError, InputError
from lahar.graphs.formats import hub

LARGEST_TEXT_FILE = 256 * disk.MIB
"""The largest tokenizers have a few tens of megabytes."""

_HUB_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@([^\s@]+))?", re.ASCII)
_MODEL_FILE = re.compile(r".*\.(onnx|lahar|ort|pb|pt2?|pth|bin|safetensors|onnxtxt|txtpb|json)", re.IGNORECASE)
_SMALL_FILE = re.compile(r"(\d+_\w+/)?[^/]+\.(json|jinja)|\d+_Dense/model\.safetensors")
_DECODER_CLASS = re.compile(r"\w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)")


@dataclass(frozen=True)
class Repository:
    name: str
    """As the user gave it."""
    folder: Path
    """Holds the small files: configs, tokenizer and template. The hub's large ones arrive there through `fetch`."""
    commit: hub.Commit | None = None
    """None for a folder of the user's."""

    @property
    def files(self) -> tuple[str, ...]:
        """The paths of its files, downloaded or not. Of a user's folder, only the top two levels are listed."""
        if self.commit:
            return self.commit.files
        paths = (path for pattern in ("*", "[!.]*/*") for path in self.folder.glob(pattern) if path.is_file())
        return tuple(sorted(path.relative_to(self.folder).as_posix() for path in paths))

    def fetch(self, file: str) -> Path:
        """Returns the path of one of `files`, after downloading it if need be."""
        path = self.folder / file
        return hub.download(self.commit.address(file)) if self.commit and not path.exists() else path

    def text(self, file: str) -> str | None:
        """Returns a small file's text, or None if there is no such file."""
        path = self.folder / file
        try:
            if not path.is_file():
                return None
            if path.stat().st_size > LARGEST_TEXT_FILE:
                raise ValueError(f"it is past the limit of {LARGEST_TEXT_FILE // disk.MIB} MiB")
            data = path.read_bytes()
            return data.decode(json.detect_encoding(data))  # Windows's tools write a BOM, and some UTF-16.
        except (OSError, ValueError) as error:
            raise FormatError(f"cannot read {file} of {self.name!r}: {error}") from None

    def json(self, file: str) -> Any:
        """Returns a JSON file's contents, or {} if there is no such file."""
        if (text := self.text(file)) is None:
            return {}
        try:
            contents = json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = (
                "it is a Git LFS pointer. Run `git lfs pull`" if text.startswith("version https://git-lfs") else error
            )
            raise FormatError(f"{file} of {self.name!r} is not JSON: {cause}") from None
        if file.endswith("config.json") and not isinstance(contents, dict):
            raise FormatError(f"{file} of {self.name!r} must hold a JSON object")
        return contents

    @property
    def is_decoder(self) -> bool:
        """Whether it generates text. Otherwise it embeds text, as a decoder wrapped by sentence-transformers does."""
        if (self.folder / "modules.json").is_file():
            return False
        if classes := self.json("config.json").get("architectures"):
            return bool(_DECODER_CLASS.search(str(classes)))
        return any((self.folder / file).is_file() for file in ("genai_config.json", "generation_config.json"))


def names_repository(source: str) -> bool:
    """Whether this is for `find`, as a folder or owner/repo is, and not a model file for `lahar.load`."""
    if os.path.isdir(source) or _is_gguf(source):
        return True
    return bool(_HUB_NAME.fullmatch(source)) and not os.path.exists(source) and not _MODEL_FILE.fullmatch(source)


def find(name: str | os.PathLike[str]) -> Repository:
    """Returns the repository in a folder, or else the one that the hub knows as owner/repo[@revision]."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a model is named by a folder or by owner/repo, not by a {type(name).__name__}")
    given = os.fspath(name)
    if os.path.isdir(folder := os.path.expanduser(given)):
        repository = Repository(given, Path(folder).absolute())
    elif _is_gguf(given):
        raise _gguf_error(given)
    elif os.path.exists(folder):
        raise FormatError(
            f"{given!r} is a file. Give the folder that holds it, with its config.json and tokenizer.json"
        )
    elif isinstance(name, str) and names_repository(name) and (match := _HUB_NAME.fullmatch(name)):
        repository = _on_the_hub(name, match[1], match[2])
    else:
        raise FormatError(f"{given!r} is neither a folder nor a name on the Hugging Face Hub, such as owner/repo")
    _check_contents(repository)
    return repository


def _on_the_hub(name: str, repo: str, revision: str | None) -> Repository:
    def recall(record: memoryview) -> Repository | None:
        folder, sha, files = json.loads(bytes(record))
        if all(os.path.exists(os.path.join(folder, file)) for file in filter(_SMALL_FILE.fullmatch, files)):
            return Repository(name, Path(folder), hub.Commit(repo, sha, tuple(files)))
        return None

    key = repr([repo, revision, *map(os.environ.get, ["HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE"])])
    if known := disk.load("repositories", key, recall):
        return known
    try:
        commit, folder, is_current = hub.snapshot(repo, revision, _SMALL_FILE)
    except FormatError as error:
        raise FormatError(f"{name!r} is not a folder, and {error}") from error.__cause__
    if is_current:
        disk.keep("repositories", key, json.dumps([str(folder), commit.sha, commit.files]).encode())
    return Repository(name, folder, commit)


def _check_contents(repository: Repository) -> None:
    files = repository.files
    if any(map(_is_gguf, files)) and not any(file.endswith((".onnx", ".safetensors")) for file in files):
        raise _gguf_error(repository.name)
    if not {"config.json", "genai_config.json"} & {*files}:
        inner = [file.rpartition("/")[0] for file in files if file.endswith(("/config.json", "/genai_config.json"))]
        advice = f"Give a local folder that has one, such as its {inner[0]}" if inner else "Is it a model's?"
        raise FormatError(f"{repository.name!r} has no config.json. {advice}")


def _is_gguf(name: str) -> bool:
    """Repositories of them end in -GGUF by custom, and llama.cpp and Ollama add a tag such as :Q4_0."""
    return bool(re.search(r"[-_.]gguf([:@][\w.-]+)?\Z", name, re.IGNORECASE))


def _gguf_error(name: str) -> FormatError:
    return FormatError(
        f"{name!r} is in GGUF, llama.cpp's format, which Lahar does not read. Give the repository that it was made "
        "from (the base model on its card, such as HuggingFaceTB/SmolLM2-135M-Instruct), or one with an ONNX file, as "
        "onnx-community's have. Lahar quantises it to 4 bits itself."
    )
