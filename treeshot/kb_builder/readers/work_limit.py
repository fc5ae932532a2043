"""Reject input whose processing cost is out of proportion to its size."""

from dataclasses import dataclass

from treeshot.errors import BadInput


@dataclass(slots=True)
class WorkLimit:
    """Counts units of work, such as parser steps or copied characters, so a rejection is deterministic."""

    remaining: int
    message: str

    def add_cost(self, cost: int) -> None:
        """Raise `BadInput(message)` once the costs exceed the allowance."""
        self.remaining -= cost
        if self.remaining < 0:
            raise BadInput(self.message)
