"""Everything that a user said about a run, and what the engine is told of it."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self, get_type_hints

from blockdraft.data.tokenizer import Tokenizer
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.hub import Adapted, TargetName, model_folder, with_adapter
from blockdraft.model_files import ADAPTER_CHANGES
from blockdraft.settings import Compute, DataSettings, EvalData, FeatureServers, ReplySettings, Tracking, TrainSettings
from blockdraft.settings.schema import Group, refuse_unknown, require_representable, take_group
from blockdraft.training.layering import from_recipe, from_record


@dataclass(frozen=True)
class Job:
    target: TargetName
    data: DataSettings
    replies: ReplySettings
    settings: TrainSettings
    evaluation: EvalData
    compute: Compute
    tracking: Tracking
    features: FeatureServers
    given: frozenset[str]
    """The names of the settings that came as flags, in --config or as keywords."""

    @classmethod
    def from_keywords(cls, target: str | Path, **values: Any) -> Self:
        """A value of None counts as not given."""
        name = with_adapter(str(target), values.pop("adapter", None))
        require_representable("target", target)
        given = frozenset(name for name, value in values.items() if value is not None)
        groups: dict[str, Any] = {name: take_group(group, values) for name, group in cls._groups().items()}
        refuse_unknown(values)
        return cls(name, given=given, **groups)

    @property
    def eval_data(self) -> DataSettings:
        """The sources of --eval-data. They are read as --data is, but whole and unmixed."""
        return replace(self.data, data=self.evaluation.eval_data, max_rows=None, mix=None, sample=None, dedupe=False)

    @property
    def prompts_per_eval_source(self) -> int:
        return -(-self.settings.eval_prompts // len(self.evaluation.eval_data))

    @property
    def is_served(self) -> bool:
        """Whether feature servers run the target."""
        return bool(self.features.feature_server)

    @property
    def reply_writers(self) -> ReplySettings:
        """Feature servers write the missing replies, unless --server names others."""
        return replace(self.replies, server=self.replies.servers or self.features.feature_server)

    def flags(self) -> dict[str, Any]:
        """Every setting, as plain JSON values."""
        named = self.target
        names = {"target": named.base, "adapter": named.adapter} if isinstance(named, Adapted) else {"target": named}
        return dict(json.loads(json.dumps(names | self._values(), default=str)))

    def completed(self, out: Path | None = None) -> Self:
        """With what was not given filled in: from the run in `out` if it resumes, and from the recipe."""
        given = {name: value for name, value in self._values().items() if name in self.given}
        identity = engine.recorded_identity(out) if out else {}
        recorded = from_record(given, identity) if identity else {}
        recipe, init = recorded.get("recipe", self.settings.recipe), self.settings.init
        if recipe in ("adapt", "long") and not init:
            raise UserError(f"--recipe {recipe} needs a drafter to start from. Name it with --init.")
        target = model_folder(self.target, weights=False)
        if identity and "adapter" not in identity["target"] and (target / ADAPTER_CHANGES).exists():
            raise UserError(
                f"The run in {out} began on a target with no adapter merged, and this one has one. To resume it, name "
                "the base alone, with no adapter_config.json in its folder. To start anew, name another --out."
            )
        if identity and self.is_served != ("vocabulary" in identity["target"]):
            raise UserError(
                f"The run in {out} began {'without' if self.is_served else 'with'} --feature-server, and must resume "
                "so. To go on the other way, name another --out, and this run as --init."
            )
        config = self._target_config(target)
        initial_arch = engine.drafter_arch(model_folder(init, weights=False), target) if init else None
        return self._with(from_recipe(recipe, given, config, initial_arch) | recorded)

    def starting_from(self, init: str | None) -> Self:
        """With another name for the drafter of --init."""
        return self._with({"init": init})

    def for_engine(self) -> dict[str, Any]:
        """The engine's TrainSettings, with folders in place of Hub ids. It downloads configs, and no weights."""
        target = model_folder(self.target, weights=False)
        values = asdict(self.settings) | asdict(self.compute)
        values |= {"target": str(target), "cache_dir": str(self.compute.cache)}
        if values["init"]:
            values["init"] = str(model_folder(values["init"], weights=False))
        elif values["mask_token_id"] is None and (tokenizer := Tokenizer(target, self.data)).exists:
            # It stands until the data and the embedding are known.
            reserved = tokenizer.reserved_tokens(self._target_config(target)["named_tokens"])
            values["mask_token_id"] = next(iter(reserved), None)
        return values

    def _target_config(self, target: Path) -> dict[str, Any]:
        if self.is_served:
            if (target / ADAPTER_CHANGES).exists():
                raise UserError(
                    "--feature-server takes no target with an adapter. Merge the two, and serve the result."
                )
            return engine.target_info(target)
        try:
            return engine.target_config(target)
        except UserError as error:
            try:
                engine.target_info(target)
            except UserError:
                raise error from None
            raise UserError(f"{error} With --feature-server, vLLM runs the target instead.") from None

    @classmethod
    def _groups(cls) -> dict[str, type[Group]]:
        return {name: kind for name, kind in get_type_hints(cls).items() if name not in ("target", "given")}

    def _values(self) -> dict[str, Any]:
        return {name: value for group in self._groups() for name, value in asdict(getattr(self, group)).items()}

    def _with(self, values: dict[str, Any]) -> Self:
        groups = {}
        for name, group in self._groups().items():
            own = {field.name: values.pop(field.name) for field in fields(group) if field.name in values}
            groups[name] = replace(getattr(self, name), **own)
        refuse_unknown(values)
        return replace(self, **groups)
