"""The commands that answer outside clients: `etude serve` and `etude infer`."""

import contextlib
import functools
import ipaddress
import os
import re
import socket
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import etude
from etude.cli.common import CHECKPOINT_HELP, ConfigFile, Host, Overrides, Port, say

_ADMIN_KEY = "ETUDE_ADMIN_KEY"
_API_KEY = "ETUDE_API_KEY"

commands = typer.Typer()


@commands.command()
def serve(config: ConfigFile, overrides: Overrides = None, host: Host = "127.0.0.1", port: Port = 0) -> None:
    """Train online: outside agents connect, chat and send rewards."""
    from etude.config.loading import load_as
    from etude.config.online import OnlineConfig
    from etude.gateway.listener import bind
    from etude.gateway.session import new_key
    from etude.processes.interrupts import run_interruptibly
    from etude.rollout.online.source import OnlineRollouts
    from etude.store.run_folder import RunFolder
    from etude.training import run
    from etude.training.display import reporting
    from etude.training.inputs import Inputs

    given_key = _take_key(_ADMIN_KEY)
    admin_key = given_key or new_key()
    settings = load_as(OnlineConfig, config, overrides or [])
    inputs = Inputs.read(settings)
    folder = RunFolder(settings.run_dir)
    with bind(host, port) as listening, folder.claim(), contextlib.closing(folder.inbox):
        _announce(listening)
        if not given_key:
            say(f"Admin key: {admin_key} (shown only now; set {_ADMIN_KEY} to choose your own)")
        source = functools.partial(OnlineRollouts, settings, folder.inbox, listening, admin_key)
        with reporting(folder.logs) as show:
            result = run_interruptibly(run.train(settings, inputs, folder, show, source))
    say(f"Trained to step {result.step} in {result.run_dir}")


@commands.command()
def infer(
    model: Annotated[
        str, typer.Argument(metavar="MODEL_OR_RUN_DIR", help="A hub name, a model's folder or a run folder.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[model.key=value ...]", help="Settings to change.")
    ] = None,
    checkpoint: Annotated[str | None, typer.Option(help=f"Of a run: {CHECKPOINT_HELP}")] = None,
    host: Host = "127.0.0.1",
    port: Port = 0,
) -> None:
    """Serve a model for use, with OpenAI's and Anthropic's APIs. Nothing is trained or recorded."""
    from etude.config.loading import load_as
    from etude.config.model import InferenceConfig
    from etude.gateway.listener import bind
    from etude.gateway.session import new_key
    from etude.processes.interrupts import run_interruptibly
    from etude.runtime.inference import serve_model
    from etude.store.run_folder import RunFolder
    from etude.training.display import reporting, temporary_logs
    from etude.training.evaluation.targets import find_model_or_run

    given_key = _take_key(_API_KEY)
    key = given_key or new_key()
    target = find_model_or_run(model, checkpoint)
    known: dict[str, Any] = {"path": target.model}
    if target.hold:  # it was trained with these prompts. Nothing else is read, as it could name code to run
        trained_with = (RunFolder(Path(model)).description() or {})["config"]["model"]
        known |= {name: trained_with.get(name, {}) for name in ("chat_template_kwargs", "image_kwargs")}
    settings = load_as(InferenceConfig, {"model": known}, overrides or [])
    with bind(host, port) as listening, temporary_logs("etude-infer-") as log_dir, reporting(log_dir):
        _announce(listening)
        if not given_key:
            say(f"API key: {key} (shown only now; set {_API_KEY} to choose your own)")
        run_interruptibly(serve_model(settings.model, listening, key, log_dir))


def _announce(listening: socket.socket) -> None:
    from etude.gateway.listener import url_of

    if not ipaddress.ip_address(listening.getsockname()[0]).is_loopback:
        say("Warning: keys and chats cross the network unencrypted. Put TLS in front.", file=sys.stderr)
    say(f"URL: {url_of(listening)}")


def _take_key(variable: str) -> str:
    """Reads a key and removes it from the environment, which child processes inherit."""
    key = os.environ.pop(variable, "")
    if not re.fullmatch(r"[!-~]*", key):
        raise etude.ConfigError(
            f"{variable} cannot be sent in a header. Use printable ASCII, with no spaces."
        )
    return key
