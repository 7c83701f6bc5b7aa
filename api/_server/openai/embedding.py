"""Runs the inputs of a request on an encoder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lahar._server.errors import FieldError
from lahar._server.openai.memory import MemoryQueue
from lahar._server.openai.requests import Embedding, check_ids
from lahar.scheduler.model import Model

if TYPE_CHECKING:
    from lahar.text._encoder import Encoder

LENGTH_MULTIPLE = 8
"""Only feeds of one length can share a batch, so each request is padded to a multiple of this many tokens."""


class Embedder:
    def __init__(self, encoder: Encoder, model: Model, memory: MemoryQueue) -> None:
        self._encoder, self.model, self._memory = encoder, model, memory

    def tokenize(self, asked: Embedding) -> list[list[int]]:
        """Returns the tokens of each input. It is for a thread, and refuses a request before any of it has run."""
        encoder = self._encoder
        if asked.dimensions not in (None, encoder.dimensions):
            problem = f"'dimensions' is not supported: this model's embeddings have {encoder.dimensions}"
            raise FieldError(problem, "dimensions", "unsupported_parameter")
        check_ids(asked.inputs, encoder.size, "input")
        if (longest := max(len(x) * isinstance(x, list) for x in asked.inputs)) > encoder.max_length:
            problem = f"an input has {longest:,} token ids, and this model takes up to {encoder.max_length:,}"
            raise FieldError(problem, "input", "context_length_exceeded")
        texts = iter(encoder.tokenize([x for x in asked.inputs if isinstance(x, str)]))
        return [next(texts) if isinstance(x, str) else x for x in asked.inputs]

    async def embed(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        vectors = np.empty((len(inputs), self._encoder.dimensions), np.float32)
        for indices, feeds in self._encoder.batches(inputs, LENGTH_MULTIPLE):
            vectors[indices] = (await self._memory.run(partial(self.model.run, feeds)))["embeddings"]
        return vectors
