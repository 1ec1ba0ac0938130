"""A model's own processor: how many tokens an image takes, and the tensors that its vision tower reads."""

import inspect
import json
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache, cachedmethod

from etude.data.images import read_image
from etude.errors import DataError, RunError, first_line
from etude.store.layout import ADAPTER_CONFIG_FILE

_SIZES_KEPT = 1024
# An image is encoded inside this text, which shows what it does to the tokens on both sides of it.
_CONTEXT = "Here is a picture.\n{}\nSay in a few words what it shows, and then count to ten."


class TextOnlyModel(DataError):
    """An image was given to a model that has no vision tower."""

    def __init__(self) -> None:
        super().__init__("The model reads text only; send it no images, or use a vision-language model.")


class ImagesUnsupported(RunError):
    """The model has a vision tower that Etude cannot use, so the policy is not to blame."""


class Expansion(NamedTuple):
    """The ids that replace an image's placeholder. `span` runs from its first image token to its last."""

    before: list[int]
    span: list[int]
    after: list[int]


@dataclass(eq=False)
class ImageProcessor:
    """It loads at the first image, since most runs have none. Its methods block, and are thread-safe."""

    path: str
    checkpoint: Path | None = None  # has the same files, for as long as it is kept
    revision: str = "main"
    trust_remote_code: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._condition = threading.Condition()
        self._loaded: dict[Any, Any] = {}
        self._expansions: LRUCache[Any, Expansion] = LRUCache(_SIZES_KEPT)

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self._load()[0].image_token)

    @property
    def token_id(self) -> int:
        """Of the tokens whose embeddings the vision tower replaces."""
        return self._load()[1]

    @cachedmethod(lambda self: self._expansions, condition=lambda self: self._condition)
    def expand(self, width: int, height: int) -> Expansion:
        import PIL.Image

        placeholder = self.placeholder
        try:
            inputs = self._run(placeholder, PIL.Image.new("RGB", (width, height)), add_special_tokens=False)
        except Exception as error:  # each family has limits of its own
            raise DataError(
                f"The model's processor refuses an image of {width} x {height} pixels: {error}. Resize it."
            ) from error
        ids: list[int] = inputs["input_ids"][0].tolist()
        start, stop = ids.index(self.token_id), len(ids) - ids[::-1].index(self.token_id)
        return Expansion(ids[:start], ids[start:stop], ids[stop:])

    def preprocess(self, url: str) -> Any:
        """The arguments of the model's forward pass, for this image in a short text."""
        return self._run(_CONTEXT.format(self.placeholder), read_image(url).pixels())

    def _run(self, text: str, pixels: Any, **options: Any) -> Any:
        return self._load()[0](text=[text], images=[[pixels]], return_tensors="pt", **options, **self.kwargs)

    def _load(self) -> tuple[Any, int]:
        if not (loaded := self._read_files()):
            raise TextOnlyModel
        return loaded

    @cachedmethod(lambda self: self._loaded, condition=lambda self: self._condition)
    def _read_files(self) -> tuple[Any, int] | None:
        import PIL.Image
        from transformers import AutoConfig

        path = str(self.checkpoint) if self.checkpoint and self.checkpoint.is_dir() else self.path
        options = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        try:
            while (adapter := Path(path, ADAPTER_CONFIG_FILE)).is_file():
                settings = json.loads(adapter.read_bytes())
                path, options["revision"] = settings["base_model_name_or_path"], settings.get("revision")
            config = AutoConfig.from_pretrained(path, **options)
            if getattr(config, "vision_config", None) is None:
                return None
            processor = _load_for_images(path, config, options)
            known = processor.image_processor.valid_kwargs.__annotations__
            if unknown := self.kwargs.keys() - known.keys():
                raise ImagesUnsupported(
                    f"model.image_kwargs sets {min(unknown)!r}, which {path}'s image processor does not "
                    f"take. It takes {', '.join(sorted(known))}."
                )
            # A failure now is not an image's fault. A tokenizer's first call is also not thread-safe.
            blank = PIL.Image.new("RGB", (64, 64))
            processor(text=[processor.image_token], images=[[blank]], return_tensors="pt", **self.kwargs)
            return processor, config.image_token_id
        except ImagesUnsupported:
            raise
        except Exception as error:  # the hub, JSON and each processor raise their own kinds
            cause = first_line(error)
            raise ImagesUnsupported(
                f"The image processor of {path} does not work: {cause}\n"
                "Check model.image_kwargs, and that the model came with its processor's files. If a class "
                "could not be imported, upgrade transformers or install torchvision."
            ) from error


def _load_for_images(path: str, config: Any, options: dict[str, Any]) -> Any:
    """Without its parts for video and sound, which need torchvision and other large packages."""
    from transformers import PROCESSOR_MAPPING, AutoTokenizer
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    whole: Any = PROCESSOR_MAPPING[type(config)]
    lenient: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    stored, _ = whole.get_processor_dict(path, revision=options["revision"])
    accepted = inspect.signature(whole.__init__).parameters
    arguments = {name: value for name, value in stored.items() if name in accepted}
    arguments |= dict.fromkeys(whole.get_attributes())
    arguments["image_processor"] = AutoImageProcessor.from_pretrained(path, **options)
    arguments["tokenizer"] = AutoTokenizer.from_pretrained(path, **options)
    return lenient(**arguments)
