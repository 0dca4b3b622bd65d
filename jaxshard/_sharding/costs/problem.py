"""Builds the solver's problem from a program's totals, on one mesh.

Each class of groups is a node, whose costs are its compute, its halos, its own collectives, its
transfers to the host and the feeding of its batch. Each reshard adds to the costs of an edge.
Each `BufferSize` is a usage.
"""

import functools
import math

import numpy as np

from jaxshard._machine.network import Network
from jaxshard._machine.record import chip_in
from jaxshard._solver.problem import Costs, Problem, Term

from ..analysis.liveness import Moved, Unscattered
from ..analysis.memory_order import StoredOperand
from ..backends import BACKENDS
from ..model import BufferSize, Totals
from ..strategies import Strategies, StrategySubset
from .communication import CommunicationCosts
from .compute import ComputeCosts

_TIE_BREAK = 0.01
"""Each buffer costs this share of one access to it, so that of two equal plans the leaner wins."""
_RESIDENT_TIE_BREAK = 0.05
"""The same for one that is held throughout. A table that a step barely reads would otherwise be
copied to every node, for a gain that is within the model's error."""


class MeshCosts:
    def __init__(
        self,
        totals: Totals,
        axes: tuple[str, ...],
        network: Network,
        has_memory_limit: bool,
        subset: StrategySubset,
    ) -> None:
        self.totals, self.network, self.has_memory_limit = totals, network, has_memory_limit
        self.strategies = Strategies(totals.spaces, axes, network.sizes, subset)
        self.compute = ComputeCosts(self.strategies, network.hardware)
        self.communication = CommunicationCosts(self.strategies, self.compute, network)
        backend = BACKENDS[network.hardware.platform]
        temporaries = max(totals.temporary_bytes / math.prod(network.sizes), 1)
        slack = (has_memory_limit and backend.limited_slack) or backend.slack
        self.slack = max(1.0, slack - chip_in(network.hardware).on_chip_bytes / temporaries)

    def problem(self) -> Problem:
        totals = self.totals
        terms = [Term((group,), table) for group, table in self.compute.seconds(totals.work)]
        for halo, count in totals.work.halos.items():
            terms.append(Term((halo.place.group,), count * self.communication.halo_seconds(halo)))
        for own, count in totals.work.collectives.items():
            seconds = count * self.communication.own_seconds(own)
            terms.append(
                Term((own.place.group,), np.full(len(self.strategies.of(own.place.group)), seconds))
            )
        for transfer, count in totals.work.transfers.items():
            waits = count * self.communication.transfer_seconds(transfer)
            terms.append(Term((transfer.place.group,), waits))
        for reshard, count in totals.reshards.items():
            ends = reshard.source.group, reshard.target.group
            terms.append(Term.between(*ends, count * self.communication.seconds(reshard)))
        if host_bandwidth := self.network.hardware.host_bandwidth:
            # Every plan must feed at least the smallest shard, so only the excess is counted.
            for place in totals.batch:
                fed = self.strategies.shard_shapes(place).prod(axis=1) * place.tensor.element_bytes
                terms.append(Term((place.group,), (fed - fed.min()) / host_bandwidth))
        sizes = [len(self.strategies.of(group)) for group in range(len(totals.spaces))]
        costs = Costs([np.zeros(size) for size in sizes], {}).plus(terms + self.tie_breaks)
        return Problem(costs, self._usages, totals.lifetimes)

    @functools.cached_property
    def tie_breaks(self) -> list[Term]:
        """Costs that only break ties, and are no part of the step time."""
        starts, stops, usages = self.totals.lifetimes.T
        is_resident = (starts == 0) & (stops == stops.max(initial=0))
        shares = np.where(is_resident, _RESIDENT_TIE_BREAK, _TIE_BREAK)
        accesses = np.bincount(usages, shares, minlength=len(self._usages))
        weighted = zip(self._usages, accesses / self.compute.bandwidth)
        return [Term(u.nodes, weight * u.table) for u, weight in weighted if len(u.nodes) == 1]

    @functools.cached_property
    def _usages(self) -> list[Term]:
        return [self._usage(buffer_size) for buffer_size in self.totals.buffer_sizes]

    def _usage(self, buffer_size: BufferSize) -> Term:
        """The bytes of a buffer under each strategy: zero where its condition does not hold."""
        place, condition = buffer_size.place, buffer_size.condition
        size = self.compute.shard_bytes(place) * buffer_size.scale
        size *= self.slack if buffer_size.is_temporary else 1
        match condition:
            case None:
                return Term((place.group,), size)
            case StoredOperand():
                return Term((place.group,), size * (self.compute.reorder_accesses(condition) > 0))
            case Moved(source, target):
                exists = self.communication.changes(source, target)
            case Unscattered(source, target):
                exists = self.communication.fails_to_scatter(source, target)
        size = size[None, :] if place == target else size[:, None]
        return Term.between(source.group, target.group, size * exists)
