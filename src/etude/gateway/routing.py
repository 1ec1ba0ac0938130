"""The experts that an episode's tokens took in a mixture of experts, fetched and held once for each token."""

from typing import NamedTuple

from etude.records import PromptImage
from etude.trie import NO_BASE, SharedSequence, Trie


class KnownRouting(NamedTuple):
    """A prompt's first `tokens` are routed as in the record's sequence numbered `base`."""

    base: int
    tokens: int


class RoutingRecord:
    def __init__(self) -> None:
        self._routings = Trie(bytearray())
        # Each prompt's routing and images, by its number in the session's trie.
        self._of_prompts: dict[int, tuple[int, tuple[PromptImage, ...]]] = {}
        self._token_bytes = 0

    def find(self, prompt: SharedSequence[int], images: tuple[PromptImage, ...] = ()) -> KnownRouting:
        """What finished calls tell of the prompt, so that the sampler need not send it."""
        for number, tokens in prompt.ancestors():
            if number in self._of_prompts:
                base, earlier = self._of_prompts[number]
                # Another image has the same ids, and takes other experts.
                return KnownRouting(base, min([tokens, *(image.start for image in {*images} ^ {*earlier})]))
        return KnownRouting(*NO_BASE)

    def add(
        self,
        prompt: SharedSequence[int],
        known: KnownRouting,
        rest: bytes,
        tokens_sampled: int,
        images: tuple[PromptImage, ...] = (),
    ) -> SharedSequence[int]:
        """Returns a call's whole routing. `rest` ends before the last token sampled, which no layer saw."""
        if not known.tokens:
            self._token_bytes = len(rest) // (len(prompt) + tokens_sampled - 1)
        routing = self._routings.extend(known.base, known.tokens * self._token_bytes, rest)
        self._of_prompts[prompt.number] = routing.number, images
        return routing
