"""A run's settings as `run.json` keeps them: without secrets, and with what each resume changed."""

import hashlib
import json
from typing import Any

from etude.config import Config
from etude.store.files import Row

_MAY_HOLD_SECRETS: dict[str, Any] = {
    "agent": {"options", "command", "env_map"},
    "services": {"__all__": {"env", "url", "command"}},
    "workspace": {"setup"},
    "sampler": {"urls"},
    "teacher": {"url"},
}


def split_secrets(config: Config) -> tuple[Row, dict[str, str]]:
    """The settings that may be shown, and a checksum of each of the others by its dotted name."""
    shown = config.model_dump(mode="json", exclude=_MAY_HOLD_SECRETS)
    secret = config.model_dump(mode="json", include=_MAY_HOLD_SECRETS)
    options = secret["agent"].pop("options")  # each whole, since the keys inside one are the user's data
    hidden = flatten(secret) | {f"agent.options.{name}": value for name, value in options.items()}
    return shown, {name: _checksum(name, value) for name, value in hidden.items() if value != []}


def flatten(value: Any, name: str = "") -> Row:
    """Each setting that has a value, by the name that an override gives it."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {} if value is None else {name: value}
    return {
        inner: leaf
        for key, item in value.items()
        for inner, leaf in flatten(item, f"{name}.{key}" if name else key).items()
    }


def find_changes(earlier: Row, later: Row, step: int) -> list[Row]:
    """Between two descriptions. Of a hidden setting, only the name is given."""
    before, after = flatten(earlier["config"]), flatten(later["config"])
    if earlier["format_version"] < 3:  # it has no checksums, and lacks the settings that came later
        names, hidden = [name for name in before if name in after], []
    else:
        old, new = earlier.get("checksums", {}), later["checksums"]
        names, hidden = list(before | after), [name for name in old | new if old.get(name) != new.get(name)]
    return [
        {"step": step, "setting": name, "before": before.get(name), "after": after.get(name)}
        for name in names
        if before.get(name) != after.get(name)
    ] + [{"step": step, "setting": name} for name in hidden]


def _checksum(name: str, value: Any) -> str:
    """Slow, and only 16 bits: enough to see a change, and too few to confirm a guess at a password."""
    text = json.dumps(value, sort_keys=True).encode()
    return hashlib.scrypt(text, salt=ascii(name).encode(), n=2**12, r=8, p=1, dklen=2).hex()
