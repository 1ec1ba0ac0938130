"""Serves one model for `etude infer`: a model process that only samples, behind a gateway."""

import asyncio
import gc
import logging
import socket
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from etude.config.model import ModelSettings
from etude.gateway.inference import InferenceGateway
from etude.processes.concurrency import run_together
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.placement import LocalPlacement
from etude.runtime.runtime import load_tokenizer
from etude.runtime.worker_group import WorkerGroup

logger = logging.getLogger(__name__)


async def serve_model(model: ModelSettings, listening: socket.socket, key: str, log_dir: Path) -> None:
    """Serves until it is cancelled, or raises when the model process fails."""
    request = LoadRequest(
        model.path,
        model.device,
        model.max_context,
        trainable=False,
        revision=model.revision,
        trust_remote_code=model.trust_remote_code,
        image_kwargs=model.image_kwargs,
        quantization=model.quantization,
    )
    workers = WorkerGroup([LocalPlacement().place_rank(0)])
    gateway = None
    try:
        await workers.start(log_dir)
        loading: list[Coroutine[Any, Any, Any]] = [load_tokenizer(model, request), workers.load(request)]
        tokenizer, _ = await run_together(loading)
        info = workers.info
        logger.info("Running %s on %s (%s): %s.", model.path, info.device, info.path, info.reason)
        for warning in info.warnings:
            logger.warning(warning)
        gateway = InferenceGateway(workers, tokenizer, key)
        await gateway.start_on(listening)
        gc.freeze()  # a full collection of the imported modules would stall every call
        logger.info("Ready, for up to %s tokens in a call.", f"{info.max_context:,}")
        raise await workers.failure()
    finally:
        await asyncio.shield(asyncio.gather(*(part.stop() for part in (gateway, workers) if part)))
