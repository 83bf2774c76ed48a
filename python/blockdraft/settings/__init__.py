"""Every setting, declared once as a field of a frozen dataclass.

Flags, help, config files and the keywords of the Python API derive from these declarations, and so does the engine's
`TrainSettings`, which `make format` writes. To add a setting, add a field to its group.
"""

from blockdraft.settings.compute import Compute
from blockdraft.settings.data import DataSettings, EvalData, TemplateSettings
from blockdraft.settings.replies import FeatureServers, ReplySettings, SamplingSettings, ServerSettings
from blockdraft.settings.schema import flag_of, require_at_least, setting, take_group
from blockdraft.settings.tracking import Tracking
from blockdraft.settings.training import TrainSettings

__all__ = [
    "Compute",
    "DataSettings",
    "EvalData",
    "FeatureServers",
    "ReplySettings",
    "SamplingSettings",
    "ServerSettings",
    "TemplateSettings",
    "Tracking",
    "TrainSettings",
    "flag_of",
    "require_at_least",
    "setting",
    "take_group",
]
