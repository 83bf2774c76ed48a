"""A drafter's folder beside its target's, and what blockdraft takes the drafter to mean."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blockdraft.errors import UserError
from blockdraft.hub import model_folder

if TYPE_CHECKING:
    import torch

    from blockdraft._engine import Ambiguities, VariantSpec

Json = dict[str, Any]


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

    @property
    def variant(self) -> "VariantSpec":
        from blockdraft.engine import engine

        return engine.variant_spec(self.arch)

    @property
    def shifted(self) -> bool:
        """Whether the anchor's slot drafts a token too."""
        return self.variant.shifted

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

    @staticmethod
    def find(name: str | Path) -> "Target":
        from blockdraft.engine import engine

        folder = model_folder(name, weights=False)
        config = engine.target_config(folder)
        portable = str(folder.resolve() if Path(name).expanduser().is_dir() else name)
        return Target(portable, folder, config["family"], config["layers"], config["named_tokens"])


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
        self._loaded.write_speculators(folder, self.target.name)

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
        """The names of the embedding and head that the drafter ships, where they are not the target's."""
        import torch

        foreign = []
        for name in ("embed_tokens.weight", "lm_head.weight"):
            if (own := _find_tensor(self.folder, name)) is None:
                continue
            folder = model_folder(self.target.name)
            targets = _find_tensor(folder, name)
            if targets is None:  # a tied head
                targets = _find_tensor(folder, "embed_tokens.weight")
            if targets is None or not torch.equal(own.bfloat16(), targets.bfloat16()):
                foreign.append(name)
        return foreign


def read_json(path: Path) -> Json:
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}. Name a model's folder.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


def _find_tensor(folder: Path, name: str) -> "torch.Tensor | None":
    from safetensors import SafetensorError, safe_open

    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for prefix in ("", "model.", "model.language_model.", "language_model.model.", "language_model."):
                    if prefix + name in file.keys():  # noqa: SIM118  (not a dict)
                        return file.get_tensor(prefix + name)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Download it again.") from None
    return None
