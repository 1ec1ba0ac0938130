"""A model's tokenizer and chat template: the one place where text becomes ids and ids become text."""

import asyncio
import logging
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_json

from etude.errors import ConfigError, DataError
from etude.gateway.errors import Refusal
from etude.gateway.id_cache import IdCache
from etude.gateway.messages import parse_messages
from etude.gateway.text_encoder import TextEncoder
from etude.records import Message

logger = logging.getLogger(__name__)

_CHAT_CACHE_CHARS = 1_000_000  # the episodes of a group send the same messages at about the same time
_INLINE_MESSAGES = 128  # a longer history is rendered in a thread
_PROBE = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "The last reply"}]


class ChatTokenizer:
    def __init__(self, tokenizer: Any, template_kwargs: dict[str, Any]) -> None:
        self.name = str(tokenizer.name_or_path)
        self.size: int = max(tokenizer.get_vocab().values()) + 1
        self._tokenizer = tokenizer
        self._template_kwargs = template_kwargs
        self._encoder = TextEncoder(tokenizer)
        self._chats = IdCache(_CHAT_CACHE_CHARS)
        self._reads_clock = "strftime_now" in str(tokenizer.chat_template)
        # The backend skips the "clean-up" that would remove spaces which the model wrote.
        self._decode = getattr(tokenizer, "backend_tokenizer", tokenizer).decode
        self._check_template()
        self.end_id = self._find_end_id()  # closes an assistant's turn
        first_id = tokenizer("a")["input_ids"][0]
        self._start_ids = [first_id] if first_id == tokenizer.bos_token_id else []

    @classmethod
    def load(cls, path: str, template_kwargs: dict[str, Any]) -> Self:
        """Blocks, and may download."""
        if Path(path).is_absolute() and not Path(path).is_dir():
            raise ConfigError(f"There is no model folder at {path}; correct model.path.")
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # the hub, JSON and Rust layers each raise their own kinds
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"Cannot load the tokenizer of {path!r}: {cause}\nSet model.path to a model's folder or "
                "its Hugging Face name. A gated model needs `hf auth login` first."
            ) from error
        return cls(tokenizer, template_kwargs)

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    async def encode_chat(self, messages: list[Message]) -> list[int]:
        """The ids that `apply_chat_template` gives, with the generation prompt."""
        key = to_json(messages).decode()
        if (known := self._chats.get(key)) is not None:
            return list(known)
        is_long = len(messages) > _INLINE_MESSAGES
        text = await asyncio.to_thread(self._render, messages) if is_long else self._render(messages)
        ids = await self._encoder.encode(text)
        if not self._reads_clock:
            self._chats.store(key, tuple(ids))
        return ids

    async def encode_text(self, text: str) -> list[int]:
        """A plain prompt's ids, behind one start token if the model uses one."""
        ids = await self._encoder.encode(text)
        return ids if ids[:1] == self._start_ids else self._start_ids + ids

    def decode(self, ids: list[int]) -> str:
        """Special tokens, and ids that only the model has, decode to nothing."""
        return str(self._decode([token for token in ids if token < self.size], skip_special_tokens=True))

    def encode_demonstration(self, messages: list[Message]) -> list[tuple[list[int], list[int]]]:
        """Prompt ids and reply ids for each assistant message, as if the model had sampled it here.

        Raises `DataError`, to which the caller adds the file and line.
        """
        try:
            messages = parse_messages(messages)
            if messages[0]["role"] == "assistant":
                raise DataError("The first message is the assistant's; put its prompt before it.")
            return [
                self._encode_turn(messages[:index], message)
                for index, message in enumerate(messages)
                if message["role"] == "assistant"
            ]
        except Refusal as refusal:
            raise DataError(str(refusal)) from None

    def _encode_turn(self, history: list[Message], turn: Message) -> tuple[list[int], list[int]]:
        prompt = self._render(history)
        whole = self._render([*history, turn], add_generation_prompt=False)
        end = self._tokenizer.convert_ids_to_tokens(self.end_id)
        if whole.startswith(prompt) and end in whole[len(prompt) :]:
            reply = whole[len(prompt) : whole.rindex(end)]
        elif prompt.rstrip().endswith("</think>") and "</think>" in turn["content"]:
            raise DataError("A reply holds thinking, which model.chat_template_kwargs turns off; remove it.")
        else:  # the template opens a new turn differently from a past one
            reply = turn["content"]
        prompt_ids = self._encoder.encode_blocking(prompt)
        # Some tokenizers put a space before text that stands alone, so prefer the reply in its context.
        joined = self._encoder.encode_blocking(prompt + reply)
        if joined[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, [*joined[len(prompt_ids) :], self.end_id]
        return prompt_ids, [*self._encoder.encode_blocking(reply), self.end_id]

    def _render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **self._template_kwargs
            )
            text.encode()  # a lone surrogate, which a data file can hold, would crash the tokenizer
        except Exception as error:  # a template is a program, and can raise anything
            raise Refusal(f"The chat template failed: {str(error)[:300]}", "messages") from None
        return text

    def _check_template(self) -> None:
        if not self._tokenizer.chat_template:
            raise ConfigError(
                f"{self.name} has no chat template; use the model's instruct version, "
                "or add a chat_template.jinja to its folder."
            )
        fix = f"Correct the template of {self.name}, or model.chat_template_kwargs."
        try:
            prompt = self._render(_PROBE[:1])
            self._render(_PROBE, add_generation_prompt=False)
        except Refusal as refusal:
            raise ConfigError(f"{refusal}\n{fix}") from None
        if _PROBE[0]["content"] not in prompt:
            raise ConfigError(f"The chat template leaves out the user's message.\n{fix}")
        for name in self._template_kwargs:
            if name not in str(self._tokenizer.chat_template):
                logger.warning("model.chat_template_kwargs sets %r, which the template never reads.", name)

    def _find_end_id(self) -> int:
        closing = self._render(_PROBE, add_generation_prompt=False).rpartition(_PROBE[1]["content"])[2]
        added = self._tokenizer.added_tokens_decoder
        for token in self._encoder.encode_blocking(closing):
            if token in added and added[token].special:
                return token
        if self._tokenizer.eos_token_id is None:
            raise ConfigError(f"{self.name} has no end token; set eos_token in its tokenizer_config.json.")
        return int(self._tokenizer.eos_token_id)
