"""Runs a command's event loop so that Ctrl-C, SIGTERM or a closed terminal shuts it down cleanly."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from etude.processes.clock import RunningTimeLoop

logger = logging.getLogger(__name__)

T = TypeVar("T")

INTERRUPTED_EXIT_CODE = 130


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C, SIGTERM or SIGHUP cancels `work`, then raises `KeyboardInterrupt`.

    After that, Ctrl-C exits at once.
    The loop has its own thread, so this also works where one is already running, as in a notebook.
    """
    loop = RunningTimeLoop()
    task = loop.create_task(work)

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    def cancel() -> None:
        task.cancel()
        logger.info("Stopping. Press Ctrl-C again to exit at once, and skip any save.")

    with (
        _on_interrupt(lambda: loop.call_soon_threadsafe(cancel)),
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        future = pool.submit(run)
        # A signal that lands on another thread is handled only when this one wakes.
        while concurrent.futures.wait([future], timeout=0.2).not_done:
            pass
    if task.cancelled():
        raise KeyboardInterrupt
    return future.result()


def ignore_stop_signals() -> None:
    """For a child that the run needs in order to save. systemd and Slurm signal every process at once."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def _on_interrupt(first: Callable[[], object]) -> Iterator[None]:
    interrupted = False

    def handle(number: int, _: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                first()
        elif number == signal.SIGINT:  # the others often come twice, as from `timeout` or a closing terminal
            os._exit(INTERRUPTED_EXIT_CODE)  # the guards end the children

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
