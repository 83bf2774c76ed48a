"""What a PEFT adapter's files say that it changes in its base model."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from blockdraft.errors import UserError
from blockdraft.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

_MERGE_IT = "Merge it with PEFT's merge_and_unload, and name the saved model with --target."
# Any other key of the config must be off or empty. Those of the second set only shape training, or show in the tensors.
_READ_KEYS = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "modules_to_save"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
}
_IDLE_KEYS = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "bias", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "runtime_config"),
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "lora_ga_config"),
}
_TRAINERS_NOTES = "unsloth_"  # begins the keys that Unsloth adds, which PEFT ignores
# The others, such as PiSSA, change the base's weights too, and those are not saved.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica")
_WRAPPER = "base_model.model."
_LANGUAGE_MODEL = re.compile(r"(model\.)?(language_model\.)?(model\.)?")
_NOT_TEXT = ("visual.", "vision_", "audio_tower.", "embed_vision.", "embed_audio.", "multi_modal_projector.", "mtp.")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<of_embedding>embedding_)?[AB](\.weight)?")
# A module that is saved whole may also, or only, come under its name in the PEFT model, beside the untrained one.
_SAVED = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_UNTRAINED = ".original_module."
_STACKED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Update:
    """A matrix gains scale * b @ a, or for an embedding the transpose of that. `a` and `b` name tensors."""

    a: str
    b: str
    rank: int
    scale: float
    transposed: bool


class Lora:
    """Weights go by their names in the base, less the prefix of the language model. Refuses all but plain LoRA."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.config = read_json(folder / ADAPTER_CONFIG)
        self._refuse_other_methods()
        self._shapes = self._read_shapes()
        self.updates: dict[str, Update] = {}
        self.copies: dict[str, str] = {}
        """For each weight that was saved whole, the tensor that replaces it."""
        for key in self._shapes:
            self._add(key)
        if not self.updates and not self.copies:
            raise UserError(f"The adapter {name} changes no weight of the language model. Name its base with --target.")
        for table in (EMBEDDING, HEAD):
            if table.removesuffix(".weight") in self._saved_modules and table not in self.copies:
                raise UserError(f'The adapter {name} lacks {table}, which "modules_to_save" names. Save it again.')

    @property
    def changes_tables(self) -> bool:
        return any(table in self.copies or table in self.updates for table in (EMBEDDING, HEAD))

    @property
    def vocabulary(self) -> int | None:
        """Its size, if the adapter holds an embedding or a head."""
        return next((self._shapes[self.copies[table]][0] for table in (EMBEDDING, HEAD) if table in self.copies), None)

    def copies_for_tied_base(self) -> dict[str, str]:
        """A table that was saved once stands for both, unless "modules_to_save" made it a table of its own."""
        own = self._saved_modules
        for table in (EMBEDDING, HEAD):
            if (key := self.copies.get(table)) and not _SAVED.sub("", key).removesuffix(".weight").endswith(own):
                return {EMBEDDING: key, HEAD: key} | self.copies
        return self.copies

    @property
    def _saved_modules(self) -> tuple[str, ...]:
        return tuple(self.config.get("modules_to_save") or ())

    def _refuse_other_methods(self) -> None:
        if (method := self.config.get("peft_type")) != "LORA":
            raise UserError(f"The adapter {self.name} is of the type {method}, and only LORA is read. {_MERGE_IT}")
        unknown = (key for key in self.config if key not in _READ_KEYS | _IDLE_KEYS)
        used = [f'"{key}"' for key in unknown if self.config[key] and not key.startswith(_TRAINERS_NOTES)]
        if (init := self.config.get("init_lora_weights")) not in _PLAIN_INITS:
            used.append(f'"init_lora_weights": "{init}"')
        if used:
            raise UserError(
                f"The adapter {self.name} uses {' and '.join(used)}, which blockdraft does not implement. {_MERGE_IT}"
            )
        saved = self.config.get("modules_to_save") or []
        if not isinstance(saved, list) or not all(isinstance(module, str) for module in saved):
            raise UserError(f'{self.folder / ADAPTER_CONFIG}: "modules_to_save" must be a list of names.')

    def _read_shapes(self) -> dict[str, list[int]]:
        path = self.folder / ADAPTER_WEIGHTS
        if not path.is_file():
            raise UserError(
                f"The adapter {self.name} has no {ADAPTER_WEIGHTS}. Pickles are never read, so save it again with PEFT."
            )
        try:
            with safe_open(path, "numpy") as file:
                return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118  (not a dict)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None

    def _add(self, key: str) -> None:
        name = _in_language_model(key)
        if name.startswith(_NOT_TEXT) or _UNTRAINED in key:
            return
        if factor := _FACTOR.fullmatch(key):
            module = factor["module"]
            self.updates[f"{_in_language_model(module)}.weight"] = self._update(module, bool(factor["of_embedding"]))
        elif ".lora_" in key or not self._shapes[key] or key.endswith(_STACKED_EXPERTS):
            raise UserError(f"The adapter {self.name} holds {key}, which is no part of plain LoRA. {_MERGE_IT}")
        elif _SAVED.search(name):
            self.copies.setdefault(_SAVED.sub("", name), key)
        else:
            self.copies[name.replace(".base_layer.", ".")] = key

    def _update(self, module: str, of_embedding: bool) -> Update:
        a, b = (f"{module}.lora_embedding_{side}" if of_embedding else f"{module}.lora_{side}.weight" for side in "AB")
        if missing := [key for key in (a, b) if key not in self._shapes]:
            raise UserError(f"The adapter {self.name} lacks the tensor {missing[0]}. Save it again.")
        rank, alpha = self._setting("r", "rank_pattern", module), self._setting("lora_alpha", "alpha_pattern", module)
        if rank < 1 or self._shapes[a][:-1] != [rank] or self._shapes[b][1:] != [rank]:
            raise UserError(
                f"In the adapter {self.name}, the factors of {module} are {self._shapes[a]} and {self._shapes[b]}, "
                f"and not matrices of the rank {rank} that its config gives. {_MERGE_IT}"
            )
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return Update(a, b, int(rank), scale, of_embedding)

    def _setting(self, key: str, pattern_key: str, module: str) -> float:
        """As in PEFT, the first pattern that matches the end of the module's name wins, and the default is 8."""
        name = module.removeprefix(_WRAPPER)
        try:
            patterns: dict[str, Any] = self.config.get(pattern_key) or {}
            matching = (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", name))
            value = next(matching, self.config.get(key, 8))
        except (re.error, AttributeError) as error:
            raise UserError(f'{self.folder / ADAPTER_CONFIG}: "{pattern_key}" is not valid: {error}.') from None
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise UserError(f'{self.folder / ADAPTER_CONFIG}: "{key}" must be a number, not {value!r}.')
        return value


def _in_language_model(key: str) -> str:
    return _LANGUAGE_MODEL.sub("", key.removeprefix(_WRAPPER), count=1)
