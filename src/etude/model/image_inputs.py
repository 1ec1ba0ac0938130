"""Puts encoded images into a flat batch of tokens. The sampler and the learner both do it here."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.model.decoder import ImageFeatures
from etude.model.device import upload
from etude.model.image_encoder import EncodedImage, Ints
from etude.model.image_processor import ImagesUnsupported
from etude.records import PromptImage

PlacedImages = list[tuple[int, EncodedImage]]  # a sequence's, each with its first position


class FlatBatch(NamedTuple):
    ids: Tensor
    positions: Tensor  # for rotary embeddings: [tokens], or [axes, tokens]
    images: ImageFeatures | None
    lookahead: dict[bool, Ints]  # as an `EncodedImage`'s, for each token


def place_images(
    prompt_ids: Sequence[int], images: Iterable[PromptImage], encoded: Mapping[str, EncodedImage]
) -> PlacedImages:
    """Checks that each takes the very tokens that the gateway gave it."""
    placed = []
    for digest, _, start, stop in images:
        image = encoded[digest]
        if prompt_ids[start:stop] != image.ids or stop == len(prompt_ids):
            raise ImagesUnsupported(
                f"An image has {stop - start} tokens in its prompt, which are not this model's "
                f"{len(image.ids)} followed by text. Use the same processor and model.image_kwargs "
                "throughout a run, and a chat template that opens the reply after the last image."
            )
        placed.append((start, image))
    return placed


def shift_at(images: PlacedImages, position: int) -> int:
    """The rotary position of a text token, less its index."""
    return sum(image.shift for start, image in images if start < position)


def overlaps(images: PlacedImages, run: range) -> bool:
    return any(start < run.stop and run.start < start + len(image.ids) for start, image in images)


def flat_batch(
    ids: Ints, positions: Ints, runs: Iterable[tuple[PlacedImages, range]], device: torch.device
) -> FlatBatch:
    """`runs` are the batch's tokens in order, as positions in sequences. A run may hold part of an image."""
    runs = list(runs)
    axes = max((len(image.offsets) for images, _ in runs for _, image in images), default=0)
    if not axes:
        return FlatBatch(upload(ids, device), upload(positions, device), None, {})
    ids, turned = ids.copy(), np.tile(positions, (axes, 1))
    rows, features, end = [], [], 0
    lookahead: dict[bool, Ints] = {}
    for images, run in runs:
        at, end = end - run.start, end + len(run)  # `at + position` is a token's row
        for start, image in images:
            first, after = (min(max(edge, run.start), run.stop) for edge in (start, start + len(image.ids)))
            turned[:, at + after : end] += image.shift
            if first == after:
                continue
            part, own = slice(at + first, at + after), slice(first - start, after - start)
            ids[part] = image.embedded_ids[own]
            turned[:, part] += image.offsets[:, own]
            for has_window, counts in image.lookahead.items():
                lookahead.setdefault(has_window, np.zeros_like(ids))[part] = counts[own]
            low, high = np.searchsorted(image.rows, [own.start, own.stop])
            rows.append(at + start + image.rows[low:high])
            features.append(image.features[:, low:high])
    shown = None
    if rows:
        shown = ImageFeatures(upload(np.concatenate(rows), device), torch.cat(features, 1).to(device))
    return FlatBatch(upload(ids, device), upload(turned if axes > 1 else turned[0], device), shown, lookahead)
