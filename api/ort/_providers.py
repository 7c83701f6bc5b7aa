"""Reads the providers that a caller asks for. Lahar is one provider, with two options of its own."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from lahar.ort._devices import PROVIDER
from lahar.ort._errors import InputValueError

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]] | None

OWN_OPTIONS = "lahar_device", "lahar_precision"


def options_in_effect(providers: Providers, provider_options: ProviderOptions = None) -> dict[str, str]:
    """Returns the options of the CPU's provider, and Lahar's own from whichever provider they were given to.

    Like onnxruntime, it forgives a name or a dict in place of a list, and lists of unequal lengths.
    """
    names: Sequence[object] = [providers] if isinstance(providers, str) else providers or ()
    dicts = [provider_options] if isinstance(provider_options, Mapping) else provider_options or ()
    found: dict[str, str] = {}
    for provider, beside in zip_longest(names, dicts):
        name, options = _name_and_options(PROVIDER if provider is None else provider)
        if name != PROVIDER:
            warnings.warn(f"Lahar has no {name}. Its {PROVIDER} runs on the best device.", stacklevel=4)
        for key, value in (*options.items(), *(beside or {}).items()):
            if str(key).lower().startswith("lahar") and key not in OWN_OPTIONS:
                raise InputValueError(f"there is no provider option {key!r}. Lahar's are {list(OWN_OPTIONS)}.")
            if key in OWN_OPTIONS and found.get(key, str(value)) != str(value):
                raise InputValueError(f"{key} cannot be both {found[key]!r} and {value!r}")
            if key in OWN_OPTIONS or name == PROVIDER:
                found[key] = str(value)
    return found


def _name_and_options(provider: object) -> tuple[str, Mapping[str, Any]]:
    match provider:
        case str(name):
            return name, {}
        case (str(name), Mapping() as options):
            return name, options
    raise InputValueError(f"a provider is a name, or a name and a dict of options, but this is {provider!r}")
