"""Drafters on their way to a serving engine: checks, conversion and the model card."""

from blockdraft.export.card import write_model_card
from blockdraft.export.check import Diagnosis, check_drafter, diagnose
from blockdraft.export.convert import Exported, export_drafter

__all__ = ["Diagnosis", "Exported", "check_drafter", "diagnose", "export_drafter", "write_model_card"]
