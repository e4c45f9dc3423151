"""Plans which device holds which expert, from the tokens that each expert was measured to get. Plain NumPy.

Each device of the expert axis has the same number of places for a layer's experts, and places are numbered through the
devices. A plan lists each expert's places: first one, then those of any copies, then `NOWHERE`. A place may be empty.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

NOWHERE = -1
# A copy's weights are read too, and most rounds are bound by memory. So none is made for less than this imbalance.
EVEN_ENOUGH = 1.05

Plan = Int[np.ndarray, "layers experts copies"]
Load = Float[np.ndarray, "layers experts"]
LayerPlan = Int[np.ndarray, "experts copies"]
LayerLoad = Float[np.ndarray, " experts"]


@dataclass(frozen=True)
class Planner:
    experts: int
    devices: int
    spare: int  # places on each device, beyond its share of the experts

    @property
    def places_each(self) -> int:
        return self.experts // self.devices + self.spare

    @property
    def most_copies(self) -> int:
        """The places of one expert. Two on one device would gain nothing."""
        return self.devices if self.spare else 1

    def in_order(self, layers: int) -> Plan:
        """Returns the plan in which each device holds a run of the experts, as it does after loading."""
        device, offset = np.divmod(np.arange(self.experts), self.experts // self.devices)
        plan = np.full((layers, self.experts, self.most_copies), NOWHERE, np.int32)
        plan[:, :, 0] = device * self.places_each + offset
        return plan

    def imbalance(self, plan: Plan, load: Load) -> float:
        """Returns the busiest device's tokens over the mean. Every layer waits for its own busiest."""
        busiest = sum(self._busiest(*layer) for layer in zip(plan, load, strict=True))
        return float(busiest * self.devices / load.sum())

    def improved(self, plan: Plan, load: Load) -> Plan:
        """Returns a plan for this load, in which a layer stays as it is unless it would gain."""
        layers = []
        for old, layer_load in zip(plan, load, strict=True):
            new = self._plan_layer(layer_load)
            gains = self._busiest(new, layer_load) < self._busiest(old, layer_load)
            layers.append(new if gains else old)
        return np.stack(layers)

    def _busiest(self, plan: LayerPlan, load: LayerLoad) -> float:
        held = plan != NOWHERE
        copies = held.sum(1)
        shares = np.repeat(load / copies, copies)
        return float(np.bincount(plan[held] // self.places_each, shares).max())

    def _plan_layer(self, load: LayerLoad) -> LayerPlan:
        """Copies the expert whose copies have the most tokens each, until the devices are even or full."""
        copies = np.ones(self.experts, int)
        best = self._packed(load, copies)
        for _ in range(self.spare * self.devices):
            if self._busiest(best, load) <= EVEN_ENOUGH * load.sum() / self.devices:
                break
            shares = np.where(copies < self.most_copies, load / copies, -1)
            copies[shares.argmax()] += 1
            plan = self._packed(load, copies)
            if self._busiest(plan, load) < self._busiest(best, load):
                best = plan
        return best

    def _packed(self, load: LayerLoad, copies: Int[np.ndarray, " experts"]) -> LayerPlan:
        """From the largest share down, gives an expert to the least busy devices that have room."""
        plan = np.full((self.experts, self.most_copies), NOWHERE, np.int32)
        tokens = np.zeros(self.devices)
        filled = np.zeros(self.devices, int)
        for expert in np.argsort(-load / copies, stable=True):
            with_room = np.flatnonzero(filled < self.places_each)
            by_tokens = with_room[np.lexsort((filled[with_room], tokens[with_room]))]
            holders = by_tokens[: copies[expert]]
            plan[expert, : len(holders)] = holders * self.places_each + filled[holders]
            tokens[holders] += load[expert] / len(holders)
            filled[holders] += 1
        return plan


def sources(old: Plan, new: Plan, places: int) -> Int[np.ndarray, "layers places"]:
    """Returns, for each place of the new plan, a place where the old one has that expert. An empty place gets any."""
    found = np.zeros((len(new), places), np.int32)
    layers, experts, copies = np.nonzero(new != NOWHERE)
    found[layers, new[layers, experts, copies]] = old[layers, experts, 0]
    return found
