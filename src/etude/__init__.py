"""Train the model inside any LLM agent by reinforcement learning."""

from etude.api import evaluate, train
from etude.data import read_tasks
from etude.errors import ConfigError, DataError, EtudeError, RunError
from etude.records import LLM, CommandResult, EpisodeView, Evaluation, TrainResult, Workspace

__all__ = [
    "LLM",
    "CommandResult",
    "ConfigError",
    "DataError",
    "EpisodeView",
    "EtudeError",
    "Evaluation",
    "RunError",
    "TrainResult",
    "Workspace",
    "evaluate",
    "read_tasks",
    "train",
]
