"""The error family, and error text that is safe to show. A message names the cause first, then the fix."""

import re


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


_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Errors quote model output, which must not be able to steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def explain_untrusted_code(error: Exception, path: str) -> ConfigError | None:
    """If transformers raised it because the model has code of its own."""
    if "trust_remote_code=True" not in str(error):
        return None
    return ConfigError(
        f"{path} loads only by running Python code that comes with it. "
        "Read that code, and if you trust it, set model.trust_remote_code = true, "
        "or give `etude export` --trust-remote-code."
    )
