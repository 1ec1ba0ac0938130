"""Answers calls with the model under training."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from etude.errors import DataError, RunError
from etude.gateway.chat.conversation import Conversation
from etude.gateway.chat.message_parser import tool_call
from etude.gateway.chat.reply_parser import ReplyParser
from etude.gateway.chat.sampled_turns import turn_key
from etude.gateway.chat.structured_output import Constraint, GrammarWriter, format_instruction
from etude.gateway.chat.tokenizer import ChatTokenizer, Prompt
from etude.gateway.errors import ClientError, ServerError, UnreadableFormat
from etude.gateway.generation import sample_reply
from etude.gateway.request import Choice, ModelRequest, StreamCallback, choice_id, gather_choices
from etude.gateway.session import Session
from etude.model.image_processor import ImagesUnsupported, TextOnlyModel
from etude.records import Call, PromptImage, derive_seed
from etude.sampler.protocol import Sampler
from etude.trie import SharedSequence, token_array


@dataclass(slots=True)
class _RequestState:
    """The state shared by all choices of one request."""

    request: ModelRequest
    session: Session
    prompt_ids: SharedSequence[int]
    images: tuple[PromptImage, ...]
    constraint: Constraint
    parser: ReplyParser
    id: str
    seed: int
    on_stream: StreamCallback | None


def _images_unsupported(error: ImagesUnsupported) -> ServerError:
    return ServerError(str(error), code="images_unsupported", status=400)  # clients retry a 500


class SamplerBackend:
    def __init__(self, sampler: Sampler, tokenizer: ChatTokenizer) -> None:
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._grammars = GrammarWriter(tokenizer)
        self.model_name = tokenizer.name
        self._failure = ""
        self._has_failed = asyncio.Event()

    async def failure(self) -> RunError:
        """Waits until a request needs a tool format or images that Etude cannot handle, now or later."""
        await self._has_failed.wait()
        return RunError(self._failure)

    async def complete(
        self, request: ModelRequest, session: Session, on_stream: StreamCallback | None = None
    ) -> list[Choice]:
        ids, images = await self._encode(request, session)
        self._check_prompt(ids, request)
        parser = ReplyParser()
        if request.prompt is None:
            parser = self._tokenizer.reply_parser(ids, request.toolset.tools, request.keeps_thinking)
            parser.thinking = "off" if request.continues_last_message else parser.thinking
        constraint = await self._grammars.constrain(request, parser)
        digests = "".join(image.digest for image in images).encode()
        request_id, seed = session.identify_call(token_array(ids).tobytes() + digests)
        prompt_ids = session.prompts.add(ids)
        state = _RequestState(
            request, session, prompt_ids, images, constraint, parser, request_id, seed, on_stream
        )
        try:
            return await gather_choices(request.n, lambda index: self._sample_choice(state, index))
        except ImagesUnsupported as error:
            raise self._fail(_images_unsupported(error)) from error
        except RunError as error:
            raise ServerError(
                str(error) or "The sampler failed.", code="sampler_failed", status=503
            ) from error

    async def count_tokens(self, request: ModelRequest, session: Session) -> int:
        return len((await self._encode(request, session)).ids)

    async def _encode(self, request: ModelRequest, session: Session) -> Prompt:
        if isinstance(request.prompt, str):
            return Prompt(await self._tokenizer.encode_text(request.prompt))
        if request.prompt is not None:
            return Prompt(request.prompt)
        messages, start = request.messages, ""
        if request.continues_last_message:
            messages, start = messages[:-1], messages[-1]["content"]
        conversation = Conversation(
            messages,
            request.toolset.tools,
            format_instruction(request),
            start,
            session.sampled_turns,
            request.template_variables,
            session.encoded,
        )
        try:
            return await self._tokenizer.encode_conversation(conversation)
        except UnreadableFormat as error:
            raise self._fail(error) from None
        except ImagesUnsupported as error:
            raise self._fail(_images_unsupported(error)) from error
        except DataError as error:
            code = "unsupported_parameter" if isinstance(error, TextOnlyModel) else "invalid_image"
            raise ClientError(str(error), "messages", code=code) from None

    def _fail(self, error: ServerError) -> ServerError:
        self._failure = str(error)
        self._has_failed.set()
        return error

    def _check_prompt(self, ids: Sequence[int], request: ModelRequest) -> None:
        param = "messages" if request.prompt is None else "prompt"
        if not ids:
            raise ClientError("The prompt has no tokens; send some text.", param)
        if len(ids) >= self._sampler.max_context:
            raise ClientError(
                f"This model's maximum context length is {self._sampler.max_context} tokens, and the "
                f"prompt's {len(ids)} leave no room for a reply; shorten it, or raise model.max_context.",
                param,
                code="context_length_exceeded",
            )
        # A tokenizer can have ids that the model lacks, and one such id would fail a whole GPU batch.
        size = self._sampler.vocab_size
        may_be_outside = ids is request.prompt or self._tokenizer.size > size
        if may_be_outside and not 0 <= np.min(ids) <= np.max(ids) < size:
            raise ClientError(f"The prompt holds a token id outside the model's 0 to {size - 1}.", param)

    async def _sample_choice(self, state: _RequestState, index: int) -> Choice:
        request, spec, on_stream = state.request, state.session.spec, state.on_stream
        call = Call(
            id=choice_id(state.id, index),
            role=request.role,
            messages=request.messages,
            reply="",
            finish_reason="stop",
            temperature=spec.temperature,
            max_tokens=min(request.token_limit(spec), self._sampler.max_context - len(state.prompt_ids)),
            prompt_ids=state.prompt_ids,
            tools=request.toolset.tools,
            instruction=format_instruction(request),
            prefilled=request.continues_last_message,
            images=state.images,
        )
        seed = derive_seed(state.seed, index, 0) if index else state.seed
        on_text = (
            (lambda text: on_stream(index, call, *state.parser.stable_prefix(text))) if on_stream else None
        )
        choice = await sample_reply(
            self._sampler,
            self._tokenizer,
            request,
            call,
            seed,
            state.session,
            state.constraint.grammar,
            on_text,
        )
        self._parse(state, choice)
        return state.constraint.check(state.request, choice)

    def _parse(self, state: _RequestState, choice: Choice) -> None:
        """Fills in the reasoning, content and tool calls, and keeps a turn with calls for its return."""
        call, parser, reply = choice.call, state.parser, choice.call.reply
        call.reasoning, answer = parser.split_thinking(reply)
        choice.content, functions = parser.split_calls(answer)
        if choice.stop and not functions and (whole := parser.split_calls(answer + choice.stop))[1]:
            choice.content, functions = whole  # the stop string was the call's closing tag
            reply, answer = reply + choice.stop, answer + choice.stop
        call.content = choice.content if choice.content != call.reply else None
        kept = functions if state.request.toolset.parallel else functions[:1]
        call.tool_calls = [
            tool_call(f"call_{derive_seed(call.id, 0, position):016x}", *function)
            for position, function in enumerate(kept)
        ]
        if functions and kept == functions:
            has_end_token = call.finish_reason == "stop" and not choice.stop
            ids = call.completion_ids[:-1] if has_end_token else call.completion_ids
            turn = self._tokenizer.sampled_turn(call.prompt_ids, ids, reply, answer)
            state.session.sampled_turns[turn_key(choice.content, call.tool_calls)] = turn
