"""Train the model inside any LLM agent by reinforcement learning."""

from etude.errors import ConfigError, DataError, EtudeError, RunError
from etude.records import LLM

__all__ = ["LLM", "ConfigError", "DataError", "EtudeError", "RunError"]
