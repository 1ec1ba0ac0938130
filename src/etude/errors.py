"""The error family. A message names the cause first, then the fix."""


class EtudeError(Exception):
    """Base of every error that Etude raises on purpose."""

    exit_code = 1


class ConfigError(EtudeError):
    """A setting or an argument is wrong."""

    exit_code = 2


class DataError(EtudeError):
    """A data file is missing, broken or ambiguous."""

    exit_code = 2


class RunError(EtudeError):
    """A run could not go on."""
