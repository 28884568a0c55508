"""The options that decide how tokens travel. `MoEConfig`, `swap_moe`, `shard` and `hf.register` all take them."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from moekit.config.choices import check_choice, check_count


@dataclass(frozen=True, kw_only=True)
class DispatchOptions:
    """Each is off by default."""

    max_rows_per_pass: int | None = None
    ranks_per_node: int | Literal["auto"] | None = None
    dispatch_dtype: Literal["fp8"] | None = None
    max_rank_load: float | None = None
    static_dispatch: bool = False

    def __post_init__(self) -> None:
        check_count("max_rows_per_pass", self.max_rows_per_pass, optional=True)
        check_choice("dispatch_dtype", self.dispatch_dtype, (None, "fp8"))
        check_choice("static_dispatch", self.static_dispatch, (False, True))
        size = self.ranks_per_node
        if size not in (None, "auto") and not (type(size) is int and size >= 1):
            raise ValueError(f"ranks_per_node={size!r} must be 'auto', or a whole number, 1 or more.")
        load = self.max_rank_load
        if load is not None and not (type(load) in (int, float) and 1 <= load < math.inf):
            raise ValueError(f"max_rank_load={load!r} must be a number, 1 or more: a multiple of the mean load.")
        for name in ("max_rows_per_pass", "max_rank_load"):
            if self.static_dispatch and getattr(self, name):
                raise ValueError(
                    f"{name} plans each micro-batch on the host, so it cannot go with static_dispatch, which CUDA "
                    "graphs of the whole layer also turn on. Unset one of them."
                )

    @classmethod
    def of(cls, holder: object) -> Self:
        """From the attributes of these names. One that `holder` lacks is off."""
        return cls(**{field.name: getattr(holder, field.name) for field in fields(cls) if hasattr(holder, field.name)})

    def switched_on(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}
