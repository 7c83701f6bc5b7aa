"""Checks that what a program assumes of its parameters is still so after they have been replaced."""

from collections.abc import Sequence

import trio

from lahar.graphs.ir.assumptions import Assumption
from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.ir.values import parameters_of


class CheckedAssumptions:
    """One program's assumptions, and the versions of the parameters for which they last held."""

    def __init__(self, assumptions: Sequence[Assumption], epoch: Epoch) -> None:
        """The assumptions must hold in `epoch`."""
        self._parameters = {x: set(parameters_of(x.weights).values()) for x in assumptions}
        self._versions = {x: epoch[x].version for group in self._parameters.values() for x in group}
        self._checked_epoch = epoch.number

    def are_known_to_hold(self, epoch: Epoch) -> bool:
        """Whether none of the assumptions' parameters has changed since they last held. It reads no contents."""
        if self._checked_epoch != epoch.number:
            if any(epoch[x].version is not version for x, version in self._versions.items()):
                return False
            self._checked_epoch = epoch.number
        return True

    async def hold(self, epoch: Epoch) -> bool:
        """Returns whether the assumptions hold in this epoch. The parameters that have changed are read in a thread."""
        changed = {x: epoch[x].version for x, version in self._versions.items() if epoch[x].version is not version}
        doubtful = [x for x, parameters in self._parameters.items() if not parameters.isdisjoint(changed)]
        if doubtful and not await trio.to_thread.run_sync(all, (x.holds(epoch) for x in doubtful)):
            return False
        self._versions, self._checked_epoch = self._versions | changed, epoch.number
        return True
