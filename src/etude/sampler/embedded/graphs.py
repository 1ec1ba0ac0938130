"""CUDA graphs, captured on first use."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from etude.model.device import free_memory

Work = Callable[[int], None]

_ROOM_TO_CAPTURE = 4 * 2**30  # well above what any pass needs


class Graphs:
    """The graphs share their working memory, so work must leave its results in buffers of its own."""

    def __init__(self, device: torch.device) -> None:
        self.waits_for_host = False  # then the work cannot be captured, and is simply run
        self._replays: dict[tuple[Work, int], Callable[[], Any]] = {}
        # Triton's interpreter runs the kernels on a CPU, where there is nothing to capture.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool = torch.cuda.graph_pool_handle() if self._stream else None

    def __contains__(self, key: tuple[Work, int]) -> bool:
        return key in self._replays

    def get(self, work: Work, size: int) -> Callable[[], Any]:
        if (work, size) not in self._replays:
            self._replays[work, size] = self._capture(functools.partial(work, size))
        return self._replays[work, size]

    def _capture(self, work: Callable[[], None]) -> Callable[[], Any]:
        if self._stream is None or self.waits_for_host:
            return work
        if not self._replays:
            work()  # compiles kernels and fills caches, which may wait
            self.waits_for_host = _waits_for_host(work)
            if self.waits_for_host:
                return work
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which empties the allocator's cache every time.
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            work()  # compiles kernels and sets up libraries, neither of which can be captured
            _release_freed_blocks_if_short(self._stream.device)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing another sampler's graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _release_freed_blocks_if_short(device: torch.device) -> None:
    """A capture takes its memory from the driver, and the allocator cannot give any back meanwhile."""
    held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if free_memory(device) - held < _ROOM_TO_CAPTURE:
        torch.cuda.empty_cache()


def _waits_for_host(work: Callable[[], None]) -> bool:
    """Found out beforehand, since a capture that fails leaves the allocator in a bad state."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)
