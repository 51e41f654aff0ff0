"""One typed, validated config, from a preset or a YAML file."""

from .loading import load_config, presets
from .schema import Config

__all__ = ["Config", "load_config", "presets"]
