"""SGLang 1.0's server, from its source alone."""

import argparse

from aiohttp import web

from support.engines.base import StandIn, error
from support.engines.llama import read_adapter

_PROMPT_MARGIN = 6


class SglangStandIn(StandIn):
    def __init__(self, arguments, environment, release):
        parser = argparse.ArgumentParser()
        parser.add_argument("--context-length", type=int, dest="context")
        parser.add_argument("--incremental-streaming-output", action="store_true")
        super().__init__(parser, arguments)
        self.is_0_5 = release == "0.5"
        self.scaled = not environment.get("SGLANG_RETURN_ORIGINAL_LOGPROB")

    def routes(self):
        yield web.get("/health", self.health)
        yield web.get("/v1/models", self.models)
        yield web.get("/server_info", self.server_info)
        yield web.get("/model_info", self.model_info)
        yield web.post("/generate", self.generate)
        yield web.post("/abort_request", self.health)  # a request here ends as soon as its client leaves
        yield web.post("/update_weights_from_disk", self.update_weights)
        yield web.post("/update_weight_version", self.update_weight_version)
        yield web.post("/flush_cache", self.flush_cache)
        yield web.post("/load_lora_adapter", self.load_adapter)
        yield web.post("/unload_lora_adapter", self.unload_adapter)

    def needs_key(self, path):
        return path != "/health"

    async def models(self, request):
        return self.cards("sglang")

    async def server_info(self, request):
        limits = {"max_req_len": self.context, "max_req_input_len": self.context - _PROMPT_MARGIN}
        if self.is_0_5:
            limits = {"max_req_input_len": self.context - 4}
        return web.json_response({"model_path": self.flags.model} | limits)

    async def model_info(self, request):
        return web.json_response({"model_path": self.flags.model, "weight_version": self.version})

    async def generate(self, request):
        body = await request.json()
        assert body["watermark"] == {"enabled": False}  # a server may have it on by default
        prompt, settings, adapter = body["input_ids"], body["sampling_params"], body.get("lora_path")
        settings |= {"max_tokens": settings["max_new_tokens"], "seed": settings.get("sampling_seed")}
        if len(prompt) + max(settings["max_tokens"], _PROMPT_MARGIN) > self.context:
            return _streamed_error("Requested token count exceeds the model's maximum context length.")
        if adapter and adapter not in self.adapters:
            return _streamed_error(f"Got LoRA adapter that has never been loaded: {adapter}")
        end_ids = set() if settings.get("ignore_eos") else {*settings["stop_token_ids"], *self.end_ids}

        def as_event(sampled, sent, ending):
            assert body["stream"] and body["return_logprob"]
            shown = sampled[sent if self.flags.incremental_streaming_output else 0 :]
            meta = {
                "finish_reason": ending and {"type": ending},
                "weight_version": self.version,
                "output_token_logprobs": [[logprob, token, None] for logprob, token in shown],
                "output_token_logprobs_length": len(sampled),
            }
            return {"text": "", "output_ids": [token for _, token in shown], "meta_info": meta}

        return await self.stream(request, prompt, settings, end_ids, self.scaled, adapter, as_event)

    async def update_weights(self, request):
        body = await request.json()
        if not self.can_read(body["model_path"]):
            return _refusal(message="Failed to get weights iterator: Repo id must be in the form 'repo_name'")
        try:
            self.model.reload(body["model_path"])
        except ValueError as cause:
            return _refusal(message=f"Failed to update weights: {cause}.")
        if body.get("flush_cache", True) and not self.clear_cache():
            return _refusal(message="Weights were updated, but the cache was not flushed.")
        return web.json_response({"success": True, "message": "Succeeded to update model weights."})

    async def update_weight_version(self, request):
        self.version = (await request.json())["new_version"]
        return web.json_response({"success": True, "new_version": self.version})

    async def flush_cache(self, request):
        return (
            web.Response(text="Cache flushed.") if self.clear_cache() else error(400, "Flush cache failed.")
        )

    async def load_adapter(self, request):
        body = await request.json()
        if not self.flags.enable_lora:
            return _refusal(error_message="LoRA is not enabled.")
        if not self.can_read(body["lora_path"]):
            return _refusal(error_message="Repo id must be in the form 'repo_name'")
        rank, adapter = read_adapter(body["lora_path"])
        if rank > self.flags.max_lora_rank or body["lora_name"] in self.adapters:
            return _refusal(error_message="The adapter is incompatible with the memory pool, or is loaded.")
        self.adapters[body["lora_name"]] = adapter
        return web.json_response({"success": True})

    async def unload_adapter(self, request):
        if self.adapters.pop((await request.json())["lora_name"], None) is None:
            return _refusal(error_message="The adapter does not exist.")
        return web.json_response({"success": True})


def _refusal(**explanation):
    return web.json_response({"success": False} | explanation, status=400)


def _streamed_error(message):
    """An error event. The HTTP status is 200, because the stream has already begun."""
    text = f"data: {error(400, message).text}\n\ndata: [DONE]\n\n"
    return web.Response(text=text, content_type="text/event-stream")
