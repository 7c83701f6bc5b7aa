"""Compiles functions for the tests, and compares them with eager mode."""

import copy

import torch
from torch.testing import assert_close


def compiled(function, *, dynamic=None, fullgraph=True, **options):
    options = {"device": "vulkan", "fallback": False} | options
    return torch.compile(function, backend="lahar", fullgraph=fullgraph, dynamic=dynamic, options=options)


def assert_as_eager(function, *calls, **options):
    """Each call's results, and its arguments afterwards, must be eager mode's. Views are copied with their base."""
    fast = compiled(function, **options)
    for arguments in calls:
        arguments = arguments if isinstance(arguments, tuple) else (arguments,)
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        assert_close(fast(*ours), function(*theirs), equal_nan=True, check_stride=True)
        assert_close(storages(ours), storages(theirs), equal_nan=True)


def storages(arguments):
    return [x.new_empty(0).set_(x.untyped_storage()) for x in arguments if torch.is_tensor(x)]
