"""Ray's actor, apart from the rest so that its process does not import Rankwire."""

from __future__ import annotations

import time

from bench.snapshots import weights


class Worker:
    def __init__(self) -> None:
        self._model: weights.Weights = {}

    def reset(self, size: int, pytorch: bool) -> None:
        self._model = weights.make(size, pytorch=pytorch)

    def receive(self, value: weights.Weights, in_place: bool) -> float:
        """Returns when it had read every byte, or copied it into its model."""
        if in_place:
            weights.copy_into(self._model, value)
        else:
            self._model = value
            self.checksums()
        return time.monotonic()

    def checksums(self) -> weights.Checksums:
        return weights.checksums(self._model)
