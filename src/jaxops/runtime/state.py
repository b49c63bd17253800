"""The explicit state of a converted function."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """An immutable pytree of everything that a converted function reads or changes besides its arguments."""

    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The trainable variables, by name."""
    buffers: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The other variables: moving averages, counters, optimiser slots."""
    rng: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The key and counter of each random op."""
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The graph's large constants, which would slow compilation as literals."""
    error: Any = None
    """With `checks=True`, the code of the first check that failed, or 0."""

    def replace(self, **fields: Any) -> "State":
        """A copy with these fields replaced."""
        return dataclasses.replace(self, **fields)

    def __repr__(self) -> str:
        groups = {name: getattr(self, name) for name in ("params", "buffers", "rng", "constants")}
        return f"State({', '.join(f'{len(group)} {name}' for name, group in groups.items())})"
