"""Another import path for the settings of data and replies, which blockdraft.settings declares."""

from blockdraft.settings.data import ROLES, DataSettings, TemplateSettings
from blockdraft.settings.replies import API_KEY_VARIABLE, ReplySettings, SamplingSettings

__all__ = ["API_KEY_VARIABLE", "ROLES", "DataSettings", "ReplySettings", "SamplingSettings", "TemplateSettings"]
