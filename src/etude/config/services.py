"""`[[services]]`, `[sampler]` and `[cluster]`: the servers and machines that a run uses."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from etude.config.base import ConfigPath, Section


class ServiceSettings(Section):
    name: str = Field(pattern=r"^\w[\w.-]*$")
    """The agent finds its URL at `llm.services[name]`."""
    command: Annotated[list[str], Field(min_length=1)] | None = None
    """Starts the server. `{port}` and `{replica}` (0, 1, ...) are replaced, here and in `env`."""
    url: str | None = Field(None, pattern=r"^https?://")
    """In place of `command`: a server that Etude does not own."""
    port: int | None = Field(None, ge=1, le=65535)
    """A fixed port; replicas take the ports after it. Default: a free one."""
    cwd: ConfigPath | None = None
    """Where the command runs. Default: the config's folder."""
    env: dict[str, str] = {}
    """Added to the command's environment."""
    replicas: int = Field(1, ge=1)
    """Copies to start. An episode stays on one."""
    ready_path: str | None = Field(None, pattern=r"^/")
    """A path whose GET status is below 400 while healthy. Default: `/`, where only 502 to 504 fail."""
    start_timeout_s: float = Field(120, gt=0)
    """Time to become ready."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url")
        ignored = sorted(self.model_fields_set & {"port", "cwd", "env", "replicas"})
        if self.url and ignored:
            raise ValueError(f"a server given by url is not started by Etude; remove {', '.join(ignored)}")
        told_port = any("{port}" in text for text in [*(self.command or []), *self.env.values()])
        if self.command and not told_port and (self.port is None or self.replicas > 1):
            raise ValueError('the server cannot learn its port; put "{port}" in command or env')
        return self


class SamplerSettings(Section):
    engine: Literal["embedded", "vllm", "sglang"] = "embedded"
    """What generates tokens. The embedded sampler shares the learner's weights."""
    service: str | None = None
    """The name of the `[[services]]` entry that runs the engine. Agents do not see it."""
    urls: list[Annotated[str, Field(pattern=r"^https?://[^/\s]")]] = []
    """In place of `service`: servers that you run yourself, one for each replica."""
    api_key_env: str | None = None
    """The environment variable that holds the servers' key, if they ask for one."""
    timeout_s: float = Field(600, gt=0)
    """The longest that a server may owe an answer and send nothing."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.engine == "embedded":
            return self  # the rest is left unread, so that one override changes the engine
        if bool(self.service) == bool(self.urls):
            raise ValueError(f"say where {self.engine} runs: give either service or urls")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise ValueError("urls names a server twice; remove one")
        return self


def check_address(address: str) -> str:
    """Refuses Ray's other forms of address, one of which would start a new cluster."""
    found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):([0-9]{1,5})", address)
    if address != "auto" and not (found and 0 < int(found[1]) < 2**16):
        raise ValueError(
            'write "auto", or the host:port that `ray start --address` takes, such as "head:6379". '
            "From outside the cluster, use `ray job submit`"
        )
    return address


class ClusterSettings(Section):
    devices: int = Field(1, ge=1)
    """GPUs to train on. On a CPU, processes."""
    address: Annotated[str, AfterValidator(check_address)] | None = None
    """A running Ray cluster: its head's `host:port`, or `auto`. Default: this machine, without Ray."""
    agent_cpus: int | None = Field(None, ge=1)
    """CPUs that Ray reserves for agents and scorers. Default: those free on CPU nodes."""
    forward_env: list[str] = []
    """Environment variables, such as keys, to copy to the processes on Ray."""
    wait_s: float = Field(60, gt=0)
    """Time for Ray to free or add the GPUs and CPUs that the run needs."""
