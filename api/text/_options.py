"""What a caller may ask of one reply, and what the repository asks where the caller is silent."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from lahar.graphs.errors import FormatError, InputError

MOST_LOGPROBS = 20

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, MOST_LOGPROBS),
}

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")

_NOT_FOLLOWED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **{name: [] for name in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    "penalty_alpha": 0,
    "stop_strings": [],
}
"""Settings that change a reply in transformers, each with the value at which it has no effect."""


class ContextFullError(InputError):
    """The prompt leaves no room for a reply."""


@dataclass(frozen=True)
class Options:
    """A field that is None takes the repository's default. Without one, it has no effect."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    """How many alternatives to report for each token."""
    schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            is_number = issubclass(type(value), kind) and not isinstance(value, bool)
            if value is not None and not (is_number and least <= value <= most):
                number = "a whole number" if kind is Integral else "a number"
                limits = f"from {least} up" if most == math.inf else f"from {least} to {most}"
                raise InputError(f"{name} must be {number} {limits}, but is {value!r:.50}")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise InputError("stop must be a string or a list of strings, none of them empty")
        object.__setattr__(self, "stop", tuple(stop))
        if not isinstance(self.schema, Mapping | None):
            raise InputError(f"schema must be a JSON schema as a dict, but is a {type(self.schema).__name__}")

    def over(self, defaults: "Options") -> "Options":
        """Returns these options, with the defaults for those that are None."""
        unset = [field.name for field in fields(self) if getattr(self, field.name) is None]
        return replace(self, **{name: getattr(defaults, name) for name in unset})

    def with_defaults(self, repository: "Options") -> "Options":
        """Returns the options that a reply goes by. `FALLBACK` serves only if nobody has said how to sample."""
        options = self.over(repository)
        return options.over(FALLBACK) if all(getattr(options, name) is None for name in _SAMPLING) else options


FALLBACK = Options(temperature=0.7, top_k=40, repetition_penalty=1.1)
"""A small model that always takes its likeliest token soon repeats itself, and one that samples freely rambles."""


def defaults_in(config: Mapping[str, Any]) -> Options:
    """Reads the sampling defaults in a `generation_config.json`, and warns of settings that Lahar does not follow."""
    if ignored := [name for name, neutral in _NOT_FOLLOWED.items() if config.get(name) not in (None, neutral)]:
        warnings.warn(
            f"Lahar does not follow {', '.join(ignored)} in generation_config.json, "
            "so its replies may differ from those of transformers",
            stacklevel=1,
        )
    given: dict[str, Any] = {name: config.get(name) for name in (*_SAMPLING, "repetition_penalty")}
    if isinstance(top_k := given["top_k"], int | float) and top_k % 1 == 0:
        given["top_k"] = max(int(top_k), 0)  # Files that were written for vLLM keep all tokens with -1.
    if config.get("do_sample") is False:
        given["temperature"] = 0
    elif config.get("do_sample") and given["temperature"] is None:
        given["temperature"] = 1
    try:
        return Options(**given)
    except InputError as error:
        raise FormatError(f"in generation_config.json, {error}") from None
