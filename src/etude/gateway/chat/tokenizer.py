"""A model's tokenizer and chat template: the one place where text becomes ids and ids become text."""

import asyncio
import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from etude.data.conversations import Turn
from etude.data.images import image_urls
from etude.errors import ConfigError, DataError, explain_untrusted_code, first_line
from etude.gateway.chat.conversation import Conversation, TemplateInput
from etude.gateway.chat.demonstration import adapt_reply, cut_reply, write_reply
from etude.gateway.chat.formats import GEMMA_QUOTE
from etude.gateway.chat.images import ExpandedImage, ImageRenderer, split_at_images, with_markers
from etude.gateway.chat.message_parser import parse_messages, parse_tools
from etude.gateway.chat.reply_parser import ReplyParser
from etude.gateway.chat.sampled_turns import SampledTurn, TextPiece, replace_turns
from etude.gateway.chat.template import ChatTemplate
from etude.gateway.chat.text_encoder import IdCache, TextEncoder, pack_ids
from etude.gateway.chat.tool_calls import functions_of
from etude.gateway.chat.vocabulary import grammar_vocabulary, is_control
from etude.gateway.errors import ApiError, ClientError
from etude.gateway.request import Json
from etude.model.image_processor import ImageProcessor, TextOnlyModel
from etude.records import Message, PromptImage
from etude.sampler.protocol import Vocabulary
from etude.trie import token_array

_CHAT_CACHE_CHARS = 1_000_000  # the episodes of a group send the same messages at about the same time
_CACHED_MESSAGES = 16  # a longer history is seldom another episode's too
_INLINE_MESSAGES = 128  # a longer history is rendered in a thread
_PROMPT_END_TOKENS = 64  # holds any format's reasoning tags, even at one byte a token


class Prompt(NamedTuple):
    ids: Sequence[int]
    images: tuple[PromptImage, ...] = ()


def read_tokenizer(path: str, setting: str, **options: Any) -> Any:
    """transformers' own tokenizer of the model that a setting names. Blocks, and may download."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(path, **options)
    except Exception as error:  # the hub, JSON and Rust layers each raise their own kinds
        cause = first_line(error)
        raise explain_untrusted_code(error, path) or ConfigError(
            f"Cannot load the tokenizer of {path!r}: {cause}\nSet {setting} to a model's folder or "
            "its Hugging Face name. A gated model needs `hf auth login` first."
        ) from error


class ChatTokenizer:
    def __init__(
        self,
        tokenizer: Any,
        template_kwargs: dict[str, Any],
        template: str | None = None,
        images: ImageProcessor | None = None,
    ) -> None:
        """`template` replaces the tokenizer's own chat template."""
        self.name = str(tokenizer.name_or_path)
        self.size: int = max(tokenizer.get_vocab().values()) + 1
        self._tokenizer = tokenizer
        self._replaced_template = template
        if template is not None:
            tokenizer.chat_template = template
        self.template = ChatTemplate(tokenizer, template_kwargs)
        self._encoder = TextEncoder(tokenizer, self.template.two_turns)
        self._images = ImageRenderer(images, self.template) if images else None
        self._chats = IdCache(_CHAT_CACHE_CHARS)
        # The backend skips the "clean-up" that would remove spaces which the model wrote.
        self._decode = getattr(tokenizer, "backend_tokenizer", tokenizer).decode
        self.added_tokens = tokenizer.added_tokens_decoder
        special = {token: added.content for token, added in self.added_tokens.items() if added.special}
        literals = self._format_literals()
        self._hidden = {token for token, text in special.items() if text not in literals}
        self._has_special_tags = len(self._hidden) < len(special)
        self.end_id = self._find_end_id()  # closes an assistant's turn
        self.call_end_id = self._find_call_end_id()  # closes one that has tool calls
        self.end_ids = tuple(dict.fromkeys((self.end_id, self.call_end_id)))
        self._control_tokens = {
            token: added.content
            for token, added in self.added_tokens.items()
            if is_control(added.content, added.special or token in self.end_ids, literals)
        }
        self._end_tokens = tuple(tokenizer.convert_ids_to_tokens(list(self.end_ids)))
        first_id = tokenizer("a")["input_ids"][0]
        self._start_ids = [first_id] if first_id == tokenizer.bos_token_id else []

    @classmethod
    def load(
        cls,
        path: str,
        template_kwargs: dict[str, Any],
        revision: str = "main",
        trust_remote_code: bool = False,
        template: str | None = None,
        images: ImageProcessor | None = None,
    ) -> Self:
        """Blocks, and may download."""
        if Path(path).is_absolute() and not Path(path).is_dir():
            raise ConfigError(f"There is no model folder at {path}; correct model.path.")
        tokenizer = read_tokenizer(path, "model.path", revision=revision, trust_remote_code=trust_remote_code)
        return cls(tokenizer, template_kwargs, template, images)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        """What a grammar needs to know of the tokens. None if llguidance cannot tell each one's bytes."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        return grammar_vocabulary(backend, self.size, self._control_tokens) if backend else None

    def control_tokens_in(self, literal: str) -> dict[str, int]:
        """Returns the text and id of each token in a format's literal that a grammar must give by id."""
        control = self._control_tokens
        return {control[token]: token for token in self.encode_literal(literal) if token in control}

    def encode_literal(self, text: str) -> list[int]:
        """Returns the ids of a short text, with no start token."""
        return self._encoder.encode_blocking(text)

    def clear_caches(self) -> None:
        self._chats.clear()
        self._encoder.clear_caches()

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
        if self._replaced_template is not None:  # a multimodal model's processor prefers this older file
            (folder / "chat_template.json").write_text(json.dumps({"chat_template": self._replaced_template}))

    async def encode_conversation(self, conversation: Conversation) -> Prompt:
        """Returns the ids that `apply_chat_template` gives, with the generation prompt and the prefill.

        Earlier turns with tool calls keep the ids that were sampled.
        """
        images: list[ExpandedImage] = []
        if image_urls(conversation.messages):
            images = await asyncio.to_thread(self._expand_images, conversation.messages)
            conversation = replace(conversation, messages=with_markers(conversation.messages))
        given, variables = conversation.for_template(self.template), dict(conversation.variables)
        is_cached = len(given.messages) <= _CACHED_MESSAGES and not (self.template.reads_clock or images)
        key = (
            to_json((given, variables, conversation.prefill), bytes_mode="hex").decode() if is_cached else ""
        )
        if (known := self._chats.get(key)) is not None:
            return Prompt(token_array(known))
        render = partial(self._render, given, variables, has_images=bool(images))
        pieces = await asyncio.to_thread(render) if len(given.messages) > _INLINE_MESSAGES else render()
        if conversation.prefill:
            opening = self.template.reasoning_format.answer_open
            pieces[-1] = TextPiece(pieces[-1].text + opening + conversation.prefill)
        ids, placed = token_array(), []
        for part, image in split_at_images(pieces, images, self.decode_all):
            texts_or_ids = (piece.text if piece.ids is None else piece.ids for piece in part)
            ids.frombytes(await self._encoder.encode_pieces(texts_or_ids, conversation.encoded))
            placed += [image.append_to(ids)] if image else []
        if is_cached:
            self._chats.store(key, ids.tobytes())
        return Prompt(ids, tuple(placed))

    def reply_parser(
        self, prompt_ids: Sequence[int], tools: list[Json], keeps_thinking: bool = False
    ) -> ReplyParser:
        """For the reply to a conversation's prompt, whose end says whether reasoning has been opened."""
        template = self.template
        thinking = template.thinking_after(self._prompt_end(prompt_ids)) if template.can_think else "off"
        tool_format = template.tool_format if tools else None
        return ReplyParser(thinking, tool_format, keeps_thinking, template.reasoning_format, tools)

    def sampled_turn(self, prompt_ids: Sequence[int], ids: list[int], reply: str, answer: str) -> SampledTurn:
        """`ids` are the reply's, with no end token. `answer` is the part of it that follows the reasoning."""

        def piece(text: str, start: int) -> TextPiece:
            return TextPiece(text, pack_ids(ids[start:]) if self.decode(ids[start:]) == text else None)

        whole = piece(reply, 0)
        if answer == reply:
            return SampledTurn(whole, whole, self._prompt_end(prompt_ids))
        start = bisect_left(range(len(ids)), True, key=lambda at: len(self.decode(ids[at:])) <= len(answer))
        return SampledTurn(piece(answer, start), whole, self._prompt_end(prompt_ids))

    async def encode_text(self, text: str) -> list[int]:
        """Returns a plain prompt's ids, with exactly one BOS token if the model uses one."""
        return self._with_start(await self._encoder.encode(text))

    def decode(self, ids: list[int]) -> str:
        """Skips special tokens, except those of the model's formats, and ids beyond the vocabulary."""
        if self._has_special_tags:
            shown = [token for token in ids if token < self.size and token not in self._hidden]
            return str(self._decode(shown, skip_special_tokens=False))
        return str(self._decode([token for token in ids if token < self.size], skip_special_tokens=True))

    def decode_all(self, ids: list[int]) -> str:
        """With special tokens."""
        return str(self._decode(ids, skip_special_tokens=False))

    def tokens_by_id(self) -> dict[int, str]:
        return {token: text for text, token in self._tokenizer.get_vocab().items()}

    def encode_turn(
        self, turn: Turn, adapt: bool = False
    ) -> tuple[list[int], list[int], tuple[PromptImage, ...]]:
        """Prompt ids, reply ids and images of a demonstrated turn, as if the model had sampled it here.

        With `adapt`, a reply loses what this model's format cannot hold, and is not refused for it.
        Raises `DataError`, to which the caller adds the file and line.
        """
        prompt_ids: list[int] = []
        placed = []
        try:
            if [message["role"] for message in turn.history] == ["prompt"]:  # a plain completion
                ids = self._encoder.encode_blocking(prompt := turn.history[0]["content"])
                prompt_ids, reply, end_id = self._with_start(ids), turn.reply["content"], self.end_id
            else:
                text, reply, end_id, images = self._write_turn(turn, adapt)
                for [piece], image in split_at_images([TextPiece(text)], images, self.decode_all):
                    prompt_ids += (ids := self._encoder.encode_blocking(prompt := piece.text))
                    placed += [image.append_to(prompt_ids)] if image else []
            # Some tokenizers put a space before text that stands alone, so prefer the reply in its context.
            joined = self._encoder.encode_blocking(prompt + reply)
            reply_ids = (
                joined[len(ids) :] if joined[: len(ids)] == ids else self._encoder.encode_blocking(reply)
            )
        except ApiError as error:
            raise DataError(str(error)) from None
        return prompt_ids, reply_ids if turn.is_cut else [*reply_ids, end_id], tuple(placed)

    def _write_turn(self, turn: Turn, adapt: bool) -> tuple[str, str, int, list[ExpandedImage]]:
        """The prompt, the reply, the token that ends it, and the images that the prompt has markers for."""

        def render(messages: list[Message], prompt: bool) -> str:
            given = Conversation(messages, tools, turn.instruction).for_template(self.template)
            return "".join(piece.text for piece in self._render(given, {}, prompt, bool(images)))

        *history, message = parse_messages([*turn.history, turn.reply])
        images, history = self._expand_images(history), with_markers(history)
        tools = parse_tools(turn.tools)
        prompt = render(history, prompt=True)
        parser, end_id = self.reply_parser(self._encoder.encode_blocking(prompt), tools), self.end_id
        if "tool_calls" in message:
            self.template.require_readable_calls()
            parser.tool_format, end_id = self.template.tool_format, self.call_end_id
        if adapt:
            message = adapt_reply(message, parser, turn.is_cut)
        if turn.prefill:
            opening = parser.reasoning_format.answer_open
            reply = parser.write_answer(message["content"], functions_of(message.get("tool_calls", [])))
            prompt, reply = prompt + opening + turn.prefill, reply.removeprefix(opening)
        else:
            try:
                whole = render([*history, message], prompt=False)
            except ClientError:
                whole = ""  # some templates refuse a last turn that they accept from the model
            end = max(whole.rfind(token, len(prompt)) for token in self._end_tokens)
            # A template may open a new turn differently from a past one.
            rendered = whole[len(prompt) : end] if whole.startswith(prompt) and end >= 0 else None
            reply = write_reply(message, parser, prompt, rendered)
        return prompt, cut_reply(reply, message) if turn.is_cut else reply, end_id, images

    def _expand_images(self, messages: list[Message]) -> list[ExpandedImage]:
        if not (urls := image_urls(messages)):
            return []
        if not self._images:
            raise TextOnlyModel
        return self._images.expand(urls)

    def _with_start(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._start_ids else self._start_ids + ids

    def _render(
        self, given: TemplateInput, variables: Json, prompt: bool = True, has_images: bool = False
    ) -> list[TextPiece]:
        template = self.template
        if self._images and has_images:
            text = self._images.render(given, prompt, variables)
        else:
            text = template.render_with_tools(given.messages, given.tools, prompt, variables)
        if not given.replacements:
            return [TextPiece(text)]
        formats = template.reasoning_format, template.tool_format
        return replace_turns(text, given.replacements, *formats, self._end_tokens)

    def _prompt_end(self, prompt_ids: Sequence[int]) -> str:
        """The whitespace and reasoning tags that end a prompt."""
        text = self.decode_all(list(prompt_ids[-_PROMPT_END_TOKENS:]))
        return text[self.template.reasoning_format.tags_start(text) :]

    def _format_literals(self) -> str:
        reasoning, calls = self.template.reasoning_format, self.template.tool_format
        parts = [*astuple(reasoning), *astuple(calls), *(astuple(calls.tags) if calls.tags else ())]
        parts += [GEMMA_QUOTE] if calls.syntax == "gemma" else []
        return "\0".join(part for part in parts if isinstance(part, str))

    def _find_call_end_id(self) -> int:
        suffix = self.template.tool_support.call_suffix.lstrip()
        for token, added in self.added_tokens.items():
            if added.content.strip() and suffix.startswith(added.content):
                return int(token)
        return self.end_id

    def _find_end_id(self) -> int:
        for token in self._encoder.encode_blocking(self.template.turn_suffix):
            if token in self.added_tokens and self.added_tokens[token].special:
                return token
        if self._tokenizer.eos_token_id is None:
            raise ConfigError(f"{self.name} has no end token; set eos_token in its tokenizer_config.json.")
        return int(self._tokenizer.eos_token_id)
