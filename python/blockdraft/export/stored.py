"""A drafter's folder beside its target's, and what blockdraft takes the drafter to mean."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blockdraft.adapters.lora import Lora
from blockdraft.errors import UserError
from blockdraft.hub import Adapted, TargetName, find_model, model_folder
from blockdraft.model_files import read_json

if TYPE_CHECKING:
    import torch

    from blockdraft._engine import Ambiguities, VariantSpec

Json = dict[str, Any]
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "language_model.")


@dataclass(frozen=True)
class Settings:
    """The settings that do not show in any tensor's shape, so that an engine can get them wrong and still run."""

    taps: list[int]  # n is the output of the target's layer n
    windows: list[int]  # of each layer, 0 for none
    causal: list[bool]  # of each layer, within the block
    rope_theta: float
    mask_token: int | None
    block_size: int
    arch: str = "dflash"
    rope_scaling: Json = field(default_factory=dict)  # in transformers' keys, with no default left out
    scales: dict[str, float] = field(default_factory=dict)  # of the embedding and the logits, by their keys
    unshifted: bool = False  # a DSpark drafter with the slots of DFlash
    draft_vocabulary: int = 0  # how many tokens it may draft, if not all

    @property
    def rope_type(self) -> str:
        return str(self.rope_scaling.get("rope_type", "default"))

    @property
    def variant(self) -> "VariantSpec":
        from blockdraft.engine import engine

        return engine.variant_spec(self.arch)

    @property
    def shifted(self) -> bool:
        """Whether the anchor's slot drafts a token too."""
        return self.variant.shifted and not self.unshifted

    @property
    def window_hides_later_slots(self) -> bool:
        layers = zip(self.windows, self.causal, strict=True)
        return any(0 < window < self.block_size and not causal for window, causal in layers)

    @property
    def drafts(self) -> int:
        return self.block_size - (not self.shifted)


@dataclass(frozen=True)
class Target:
    name: str  # a Hub id or an absolute path
    folder: Path
    family: str
    layers: int
    named_tokens: list[int]
    max_positions: int = 0
    base: str = ""  # the model under the adapter, or with none `name`
    lora: Lora | None = None
    revision: str | None = None  # of the base
    vocabulary: int = 0

    @staticmethod
    def find(name: TargetName) -> "Target":
        from blockdraft.engine import engine

        model = find_model(name, weights=False)
        config = engine.target_info(model.folder)
        facts = {key: config[key] for key in ("family", "layers", "named_tokens", "max_positions", "vocabulary")}
        return Target(**vars(model), **facts)

    @property
    def has_mrope(self) -> bool:
        """Whether its positions have several parts, for images."""
        return self.family.startswith("qwen3_5")

    def table(self, module: str) -> "torch.Tensor | None":
        """The weight of "embed_tokens" or "lm_head", downloaded if need be. None if it is absent or quantised."""
        # Only an adapter that names its base has a revision, and only its own name leads to that.
        folder = model_folder(Adapted(self.base, self.name) if self.lora and not self.revision else self.name)
        tensors = _tensors_of(folder, module) or _tensors_of(folder, "embed_tokens")  # a tied head
        return _plain_weight(tensors)


class StoredDrafter:
    """Reads the weights too, and refuses what blockdraft would misread."""

    def __init__(self, folder: Path, target: Target) -> None:
        from blockdraft.engine import engine

        self.folder = folder
        self.target = target
        self._loaded = engine.StoredDrafter(folder, target.folder)
        self.settings = Settings(**self._loaded.settings)
        self.config = read_json(folder / "config.json")

    def write_zlab(self, folder: Path) -> None:
        self._loaded.write(folder)

    def write_speculators(self, folder: Path) -> None:
        self._loaded.write_speculators(folder, self.target.base)

    def rope_frequencies(self) -> list[float]:
        return self._loaded.rope_frequencies

    def ambiguities(self) -> "Ambiguities":
        return self._loaded.ambiguities()

    def settings_when_written(self) -> Settings | None:
        """Only weights that blockdraft wrote remember them."""
        from safetensors import safe_open

        path = self.folder / "model.safetensors"
        if not path.is_file():
            return None
        with safe_open(path, "pt") as file:
            record = (file.metadata() or {}).get("blockdraft_settings")
        try:
            return Settings(**json.loads(record)) if record else None
        except (ValueError, TypeError):
            raise UserError(f"The blockdraft_settings in the header of {path} are damaged.") from None

    def foreign_vocabulary(self) -> list[str]:
        """The names of the embedding and head that the drafter ships, where they are known not to be the target's."""
        borrowed = ("embed_tokens",) if self.settings.draft_vocabulary else ("embed_tokens", "lm_head")
        return [f"{module}.weight" for module in borrowed if self._ships_another(module)]

    def _ships_another(self, module: str) -> bool:
        if (own := _plain_weight(_tensors_of(self.folder, module))) is None:
            return False
        if self.target.lora and self.target.lora.changes_tables:
            return True
        if (targets := self.target.table(module)) is None:
            return False
        shared = min(len(own), len(targets))  # the target's vocabulary may have been resized
        return not own[:shared].bfloat16().equal(targets[:shared].bfloat16())


def _tensors_of(folder: Path, module: str) -> "dict[str, torch.Tensor]":
    """By the ends of their names, such as "weight"."""
    from safetensors import SafetensorError, safe_open

    stems = [f"{prefix}{module}" for prefix in _PREFIXES]
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    stem, _, end = name.rpartition(".")
                    if stem in stems:
                        tensors[end] = file.get_tensor(name)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Download it again.") from None
    return tensors


def _plain_weight(tensors: "dict[str, torch.Tensor]") -> "torch.Tensor | None":
    weight = tensors.get("weight")
    return weight if weight is not None and weight.is_floating_point() and weight.element_size() > 1 else None
