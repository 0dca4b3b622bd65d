"""States the program's demands, on one mesh, as a problem for the solver."""

import numpy as np

from .._machine.network import Network
from .._model.build import Demands, Holding
from .._solver.problem import Costs, Problem, Term
from .communication import CommunicationCosts
from .compute import ComputeCosts
from .strategies import Strategies


class Pricing:
    def __init__(self, demands: Demands, axes: tuple[str, ...], network: Network) -> None:
        self.demands, self.network = demands, network
        self.strategies = Strategies(demands.spaces, axes, network.sizes)
        self.compute = ComputeCosts(self.strategies, network.hardware)
        self.communication = CommunicationCosts(self.strategies, self.compute, network)

    def problem(self) -> Problem:
        demands = self.demands
        terms = [Term((group,), table) for group, table in self.compute.seconds(demands.work)]
        for halo, count in demands.halos.items():
            terms.append(Term((halo.place.group,), count * self.communication.halo_seconds(halo)))
        for transfer, count in demands.transfers.items():
            ends = transfer.source.group, transfer.target.group
            terms.append(Term.between(*ends, count * self.communication.seconds(transfer)))
        sizes = [len(self.strategies.of(group)) for group in range(len(demands.spaces))]
        costs = Costs([np.zeros(size) for size in sizes], {}).plus(terms)
        return Problem(
            costs, [self._usage(holding) for holding in demands.holdings], demands.lifetimes
        )

    def _usage(self, holding: Holding) -> Term:
        size = self.compute.shard_bytes(holding.place)
        if holding.ends is None:
            return Term((holding.place.group,), size)
        source, target = holding.ends
        size = size[None, :] if holding.place == target else size[:, None]
        return Term.between(
            source.group, target.group, size * self.communication.changes(source, target)
        )
