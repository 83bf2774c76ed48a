"""Settings are fields of frozen dataclasses. Flags, help and config files all derive from that one declaration."""

import os
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from blockdraft.errors import UserError


def setting(help: str, default: Any = MISSING) -> Any:
    """A field whose type is bool, int, float, str, Path, one of those or None, or a tuple for a flag that repeats."""
    return field(default=default, metadata={"help": help})


def take_group(group: Any, values: dict[str, Any]) -> Any:
    """Builds the dataclass `group` from those of `values` that are its fields, and removes them."""
    own = {each.name: values.pop(each.name) for each in fields(group) if each.name in values}
    for each in fields(group):
        value = own.get(each.name)
        if value is not None and get_origin(each.type) is tuple:
            own[each.name] = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
        elif value is not None and each.type == Path | None:
            own[each.name] = Path(value).expanduser()
    return group(**own)


def require_at_least(minimum: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise UserError(f"--{name.replace('_', '-')} must be at least {minimum}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class Compute:
    """Where and how a model runs."""

    device: str | None = setting("cpu or cuda:N. Default: a GPU if there is one.", None)
    precision: str | None = setting("fp32, bf16 or fp8. Default: bf16 on a GPU, fp32 on the CPU.", None)
    kernels: str = setting("auto, portable (no Hopper-only kernels) or twins (plain ATen).", "auto")
    seed: int = setting("Decides every random draw.", 0)
    cache_dir: Path | None = setting("For prepared data and tuned kernels. Default: ~/.cache/blockdraft.", None)

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise UserError(f"--seed must be from 0 to 2^63 - 1, not {self.seed}.")

    @property
    def cache(self) -> Path:
        return self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "blockdraft"

    def backend(self) -> Any:
        from blockdraft.engine import engine

        return engine.Backend(self.device or "", self.precision or "", self.kernels, self.cache)
