"""Everything that a user said about a run, and what the engine is told of it."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from pathlib import Path
from typing import Any, Self

from blockdraft.data.settings import DataSettings, ReplySettings
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.hub import model_folder
from blockdraft.report.trackers import Tracking
from blockdraft.settings import Compute, setting, take_group


def _field(entry: dict[str, Any]) -> tuple[str, Any, Any]:
    kind: Any = {"bool": bool, "int": int, "float": float, "str": str}[entry["type"]]
    default = entry["default"]
    return entry["name"], kind | None if default is None else kind, field(default=default, metadata=entry)


# The engine declares these, with their defaults and help, in src/train/config/settings.cpp.
TrainSettings: Any = make_dataclass("TrainSettings", map(_field, engine.train_schema()), frozen=True, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class EvalData:
    """Evaluation and saving."""

    eval_data: tuple[str, ...] = setting("Prompts to evaluate on, in place of --held-out. Repeats.", ())


@dataclass(frozen=True)
class Job:
    target: str
    data: DataSettings
    replies: ReplySettings
    settings: TrainSettings
    evaluation: EvalData
    compute: Compute
    tracking: Tracking

    @classmethod
    def from_keywords(cls, target: str | Path, **values: Any) -> Self:
        groups = [take_group(group.type, values) for group in fields(cls)[1:]]
        if values:
            raise UserError(f"There is no setting {', '.join(values)}.")
        return cls(str(target), *groups)

    def flags(self) -> dict[str, Any]:
        """As plain JSON values."""
        values = {"target": self.target}
        for group in fields(self)[1:]:
            values |= asdict(getattr(self, group.name))
        return dict(json.loads(json.dumps(values, default=str)))

    def for_engine(self) -> dict[str, Any]:
        """Downloads configs, and no weights."""
        target = model_folder(self.target, weights=False)
        values = asdict(self.settings) | asdict(self.compute)
        values |= {"target": str(target), "cache_dir": str(self.compute.cache)}
        for name, value in values.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"--{name.replace('_', '-')} must be a finite number, not {value}.")
        if values["init"]:
            values["init"] = str(model_folder(values["init"], weights=False))
        elif values["mask_token_id"] is None and (tokenizer := Tokenizer(target, self.data)).exists:
            values["mask_token_id"] = tokenizer.spare_token(engine.target_config(target)["named_tokens"])
        return values
