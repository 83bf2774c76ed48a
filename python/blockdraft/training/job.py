"""Everything that a user said about a run, and what the engine is told of it."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self, get_type_hints

from blockdraft.data.tokenizer import Tokenizer
from blockdraft.engine import engine
from blockdraft.hub import model_folder
from blockdraft.settings import Compute, DataSettings, EvalData, ReplySettings, Tracking, TrainSettings
from blockdraft.settings.schema import refuse_unknown, take_group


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
        groups: list[Any] = [take_group(group, values) for group in list(get_type_hints(cls).values())[1:]]
        refuse_unknown(values)
        return cls(str(target), *groups)

    def flags(self) -> dict[str, Any]:
        """Every setting, as plain JSON values."""
        values = {"target": self.target}
        for group in fields(self)[1:]:
            values |= asdict(getattr(self, group.name))
        return dict(json.loads(json.dumps(values, default=str)))

    def for_engine(self) -> dict[str, Any]:
        """The engine's TrainSettings, with folders in place of Hub ids. It downloads configs, and no weights."""
        target = model_folder(self.target, weights=False)
        values = asdict(self.settings) | asdict(self.compute)
        values |= {"target": str(target), "cache_dir": str(self.compute.cache)}
        if values["init"]:
            values["init"] = str(model_folder(values["init"], weights=False))
        elif values["mask_token_id"] is None and (tokenizer := Tokenizer(target, self.data)).exists:
            values["mask_token_id"] = tokenizer.spare_token(engine.target_config(target)["named_tokens"])
        return values
