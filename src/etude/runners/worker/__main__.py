"""A worker: imports the user's function and runs the jobs that arrive, until the run hangs up."""

import contextlib
import faulthandler
import gc
import resource
import sys

import psutil

from etude.errors import EtudeError
from etude.processes.channel import ParentChannel
from etude.runners.messages import Ready, Setup
from etude.runners.worker.certificates import load_certificates_lazily
from etude.runners.worker.function import UserFunction
from etude.runners.worker.link import Executor, Link
from etude.runners.worker.shared_loop import SharedLoop
from etude.runners.worker.threads import MainThread, ThreadPerJob

_OPEN_FILES = 10_240  # the most that macOS allows; a common default, 256, is less than the episodes at once


def _allow_more_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        if 0 <= soft < _OPEN_FILES:
            wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _memory_bytes() -> int:
    return psutil.Process().memory_info().rss


def main() -> None:
    channel = ParentChannel()
    setup: Setup = channel.receive()
    faulthandler.enable()
    _allow_more_open_files()
    load_certificates_lazily()
    try:
        function = UserFunction(setup)
    except EtudeError as error:
        channel.send(error)
        sys.exit(1)
    # With imported objects out of the count, full collections are cheap and come soon enough
    # to close the connections of clients that an agent drops.
    gc.freeze()
    gc.collect()
    link = Link(channel)
    executor: Executor
    if function.is_async:
        executor = SharedLoop(function, link.finish)
    elif setup.kind == "agent":
        executor = ThreadPerJob(function, link.finish)
    else:
        executor = MainThread(function, link.finish)
    channel.send(Ready(isinstance(executor, MainThread), function.extras, _memory_bytes()))
    link.connect(executor)
    executor.run_forever()


if __name__ == "__main__":
    main()
