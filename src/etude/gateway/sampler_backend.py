"""Answers calls with the model under training."""

import struct
from contextlib import aclosing

from etude.errors import RunError
from etude.gateway.errors import Fault, Refusal
from etude.gateway.request import ModelRequest
from etude.gateway.session import Session
from etude.gateway.stop_strings import StopWatcher, cut_at_stop
from etude.gateway.tokenizer import ChatTokenizer
from etude.records import Call
from etude.sampler.protocol import Sampler, SampleRequest


class SamplerBackend:
    def __init__(self, sampler: Sampler, tokenizer: ChatTokenizer) -> None:
        self._sampler = sampler
        self._tokenizer = tokenizer
        self.model_name = tokenizer.name

    async def complete(self, request: ModelRequest, session: Session) -> Call:
        prompt_ids = await self._encode(request)
        call_id, seed = session.identify_call(struct.pack(f"<{len(prompt_ids)}I", *prompt_ids))
        call = Call(
            id=call_id,
            role=request.role,
            messages=request.messages,
            reply="",
            finish_reason="stop",
            temperature=session.spec.temperature,
            max_tokens=min(request.token_limit(session.spec), self._sampler.max_context - len(prompt_ids)),
            prompt_ids=prompt_ids,
        )
        try:
            await self._sample_into(call, seed, request.stop)
        except RunError as error:
            raise Fault(str(error) or "The sampler failed.", code="sampler_failed", status=503) from error
        return call

    async def _encode(self, request: ModelRequest) -> list[int]:
        if request.prompt is None:
            ids = await self._tokenizer.encode_chat(request.messages)
        elif isinstance(request.prompt, str):
            ids = await self._tokenizer.encode_text(request.prompt)
        else:
            ids = request.prompt
        param = "messages" if request.prompt is None else "prompt"
        if not ids:
            raise Refusal("The prompt has no tokens; send some text.", param)
        if len(ids) >= self._sampler.max_context:
            raise Refusal(
                f"This model's maximum context length is {self._sampler.max_context} tokens, and the "
                f"prompt's {len(ids)} leave no room for a reply; shorten it, or raise model.max_context.",
                param,
                code="context_length_exceeded",
            )
        # A tokenizer can have ids that the model lacks, and one such id would fail a whole GPU batch.
        size = self._sampler.vocab_size
        if (ids is request.prompt or self._tokenizer.size > size) and not 0 <= min(ids) <= max(ids) < size:
            raise Refusal(f"The prompt holds a token id outside the model's 0 to {size - 1}.", param)
        return ids

    async def _sample_into(self, call: Call, seed: int, stop: tuple[str, ...]) -> None:
        end_ids = (self._tokenizer.end_id,)  # a base model's generation config may not list it
        request = SampleRequest(call.prompt_ids, call.max_tokens, call.temperature, seed, bool(stop), end_ids)
        watcher = StopWatcher(stop, self._tokenizer.decode) if stop else None
        text_ids: list[int] = []
        async with aclosing(self._sampler.sample(request)) as pieces:
            async for piece in pieces:
                # The end token is not always marked special, so decoding alone might show it.
                shown = piece.ids[:-1] if piece.finish_reason == "stop" else piece.ids
                kept = watcher.tokens_until_stop(shown) if watcher else None
                text_ids += shown[:kept]
                call.completion_ids += piece.ids[:kept]
                call.logprobs += piece.logprobs[:kept]
                call.versions += piece.versions[:kept]
                if reason := piece.finish_reason if kept is None else "stop":
                    call.finish_reason = reason
                    call.reply = cut_at_stop(self._tokenizer.decode(text_ids), stop)
                    return
        raise RunError("The sampler ended a reply without finishing it.")
