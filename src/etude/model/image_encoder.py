"""Runs a model's frozen vision tower, once for each image, and keeps what its text model is given.

The model's own forward pass does the work, and is stopped where its text model would begin. So features,
positions and masks are whatever transformers makes them, and no family is known by name.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor

from etude.errors import first_line
from etude.model.decoder import Decoder, patched
from etude.model.device import is_out_of_memory
from etude.model.image_processor import ImageProcessor, ImagesUnsupported, TextOnlyModel
from etude.model.policy import Model, towers
from etude.processes.machine import available_memory, usable_cores
from etude.records import PromptImage

logger = logging.getLogger(__name__)

Ints = NDArray[np.int64]

_MOST_CACHE_BYTES = 16 * 2**30
_MOST_THREADS = 8


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """An image's span: its tokens from the first image token to the last, with any markers between them."""

    ids: list[int]  # as in the prompt
    embedded_ids: Ints  # as the text model's embeddings are given them
    rows: Ints  # the image tokens
    features: Tensor  # [levels, rows, hidden]: embeddings, then what Qwen3-VL adds after its first layers
    offsets: Ints  # [axes, tokens]: each token's rotary position, less its index
    shift: int  # the same for all later tokens
    # How many later tokens each sees, if any does: in layers with a window (True), and in those without.
    lookahead: dict[bool, Ints]


class ImageEncoder:
    def __init__(
        self, model: Model, processor: ImageProcessor, trial: Callable[[PromptImage, Any], None]
    ) -> None:
        """`trial` is given the first image and its inputs, and raises if the fast path is wrong for them."""
        self.images_encoded = 0
        self._model = model
        self._processor = processor
        self._trial: Callable[[PromptImage, Any], None] | None = trial
        self._failed_trial: ImagesUnsupported | None = None
        # On the host, where it takes nothing from the KV cache or the learner.
        self._cache: LRUCache[str, EncodedImage] = LRUCache(
            min(_MOST_CACHE_BYTES, available_memory() // 8), lambda image: image.features.nbytes
        )
        self._threads = min(_MOST_THREADS, usable_cores())
        self._pool = ThreadPoolExecutor(self._threads)
        self._preprocessing: dict[str, Future[Any]] = {}

    def encode(self, images: Iterable[PromptImage]) -> dict[str, EncodedImage]:
        """By digest."""
        missing, found = {image.digest: image for image in images}, {}
        while missing:
            for digest, result in self.poll(missing.values(), None).items():
                found[digest] = unwrap(result)
                del missing[digest]
        return found

    def poll(
        self, images: Iterable[PromptImage], timeout_s: float | None
    ) -> dict[str, EncodedImage | ImagesUnsupported]:
        """Those that are ready. Threads resize the next few, so the device need not wait for that."""
        wanted = {image.digest: image for image in images}
        if self._failed_trial:
            return dict.fromkeys(wanted, self._failed_trial)
        found: dict[str, EncodedImage | ImagesUnsupported] = {
            digest: self._cache[digest] for digest in wanted if digest in self._cache
        }
        if not (missing := [digest for digest in wanted if digest not in found]):
            return found
        started = self._preprocessing = {
            digest: self._preprocessing.get(digest)
            or self._pool.submit(self._processor.preprocess, wanted[digest].url)
            for digest in islice(missing, 2 * self._threads)  # an image's pixels may take 50 MB
        }
        wait(started.values(), 0 if found else timeout_s, FIRST_COMPLETED)
        for digest in [digest for digest, future in started.items() if future.done()]:
            try:
                found[digest] = self._encode(wanted[digest], started.pop(digest).result())
            except Exception as error:  # a server must outlive one request's failure
                found[digest] = _explain(error)
        return found

    @torch.no_grad()
    def _encode(self, image: PromptImage, inputs: Any) -> EncodedImage:
        if self._failed_trial:
            raise self._failed_trial
        _require_towers(self._model)
        inputs = inputs.to(self._model.device, self._model.dtype)
        ids = inputs["input_ids"][0].cpu().numpy()
        rows = np.flatnonzero(ids == self._processor.token_id)
        span = slice(int(rows[0]), int(rows[-1]) + 1)
        encoded = self._cache[image.digest] = _read_span(ids, rows, span, *_run_towers(self._model, inputs))
        self.images_encoded += 1
        if trial := self._trial:
            self._trial = None
            try:
                trial(image._replace(start=span.start, stop=span.stop), inputs)
            except ArithmeticError as error:
                self._failed_trial = ImagesUnsupported(
                    f"The fast path is wrong for this model's images: {error}. Use a family that "
                    "docs/images.md lists, and report this one."
                )
                raise self._failed_trial from error
            except Exception:  # such as a lack of memory, which says nothing about the next image
                self._trial = trial
                del self._cache[image.digest]
                raise
        return encoded


def unwrap(result: EncodedImage | ImagesUnsupported) -> EncodedImage:
    if isinstance(result, ImagesUnsupported):
        raise result
    return result


def require_encoder(decoder: Decoder | None) -> ImageEncoder:
    if not (decoder and decoder.image_encoder):
        raise ImagesUnsupported(
            "Images need the fast path, and this model takes the plain one. Use a family that "
            "docs/images.md lists."
        )
    return decoder.image_encoder


def _require_towers(model: Model) -> None:
    missing = [name for name in getattr(model, "missing_tower_weights", ()) if "audio" not in name]
    if missing or not towers(model):
        lack = f"has no weights for {missing[0]}" if missing else "was saved without its vision tower"
        raise ImagesUnsupported(f"The model {lack}, so it cannot see images. Use the whole model.")


def _explain(error: Exception) -> ImagesUnsupported:
    if isinstance(error, ImagesUnsupported):
        return error
    cause = first_line(error)
    if isinstance(error, TextOnlyModel):
        return ImagesUnsupported(cause)
    logger.error("An image could not be encoded", exc_info=error)  # only the message leaves this process
    fix = (
        "Send smaller images, or limit their size in model.image_kwargs."
        if is_out_of_memory(error)
        else "Check that docs/images.md lists this family, and report the traceback in the model's log."
    )
    return ImagesUnsupported(f"The model could not encode an image: {type(error).__name__}: {cause}\n{fix}")


class _TextModelReached(Exception):
    pass


def _run_towers(model: Model, inputs: Any) -> tuple[Tensor, dict[str, Any]]:
    """The ids that the model embeds, and the arguments that it gives its text model."""
    embedding, embedded, given = model.get_input_embeddings(), [], {}
    embed = embedding.forward

    def note_ids(ids: Tensor) -> Any:
        embedded.append(ids)
        return embed(ids)

    def stop(**arguments: Any) -> None:
        given.update(arguments)
        raise _TextModelReached

    patches = [(embedding, "forward", note_ids), (model.get_decoder(), "forward", stop)]
    with patched(patches), contextlib.suppress(_TextModelReached):
        model(**inputs, use_cache=False)
    return embedded[0][0], given


def _read_span(ids: Ints, rows: Ints, span: slice, embedded: Tensor, given: dict[str, Any]) -> EncodedImage:
    levels = [given["inputs_embeds"][0, rows], *(given.get("deepstack_visual_embeds") or ())]
    indices = np.arange(len(ids))
    offsets = np.zeros((1, len(ids)), np.int64)
    if (positions := given.get("position_ids")) is not None:
        offsets = positions.reshape(-1, len(ids))[-3:].cpu().numpy() - indices
    lookahead = {}
    masks = given.get("attention_mask")
    for layer_type, mask in masks.items() if isinstance(masks, dict) else ():
        if mask is not None and mask.ndim == 4:
            visible = mask[0, 0, span] == 0 if mask.is_floating_point() else mask[0, 0, span]
            last_seen = len(ids) - 1 - visible.flip(1).byte().argmax(1).cpu().numpy()
            if (counts := last_seen - indices[span]).any():
                lookahead["sliding" in layer_type] = counts
    return EncodedImage(
        ids[span].tolist(),
        embedded[span].cpu().numpy(),
        rows - span.start,
        torch.stack(levels).cpu(),
        offsets[:, span],
        int(offsets[0, -1]),
        lookahead,
    )
