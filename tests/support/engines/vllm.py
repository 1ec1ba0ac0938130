"""vLLM's server, of 0.26 or 0.30."""

import argparse
import json
import time

from aiohttp import web
from tokenizers import Tokenizer

from support.engines.base import StandIn, error
from support.engines.llama import log_softmax, read_adapter
from support.engines.vllm_transfer import TransferEngine


class VllmStandIn(StandIn):
    def __init__(self, arguments, environment, release):
        parser = argparse.ArgumentParser()
        parser.add_argument("--max-model-len", type=int, dest="context")
        parser.add_argument("--logprobs-mode", default="raw_logprobs")
        parser.add_argument("--weight-transfer-config", type=json.loads)
        parser.add_argument("--tensor-parallel-size", type=int, default=1)
        super().__init__(parser, arguments)
        self.environment = environment
        self.is_0_26 = release == "0.26"
        self.is_paused = False
        self.started = time.time()
        self.transfer = TransferEngine(self, (self.flags.weight_transfer_config or {}).get("backend"))

    async def crash(self):
        self.transfer.close()
        await super().crash()

    def routes(self):
        yield web.get("/health", self.health)
        yield web.get("/v1/models", self.models)
        yield web.post("/v1/completions", self.completions)
        yield web.get("/metrics/", self.metrics)
        yield web.post("/detokenize", self.detokenize)
        if self.environment.get("VLLM_SERVER_DEV_MODE") == "1":
            yield web.get("/server_info", self.server_info)
            if not self.is_0_26:
                yield web.get("/weight_info", self.weight_info)
                yield web.post("/update_weight_version", self.update_weight_version)
            yield web.get("/is_paused", self.show_pause)
            yield web.get("/get_world_size", self.world_size)
            steps = "init_weight_transfer_engine|start_weight_update|update_weights|finish_weight_update"
            yield web.post(f"/{{step:{steps}}}", self.transfer_step)
            yield web.post("/abort_requests", self.health)  # a request here ends as soon as its client leaves
            yield web.post("/{action:pause|resume}", self.pause_or_resume)
            yield web.post("/collective_rpc", self.collective_rpc)
            yield web.post("/reset_prefix_cache", self.reset_prefix_cache)
        if self.environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1":
            yield web.post("/v1/load_lora_adapter", self.load_adapter)
            yield web.post("/v1/unload_lora_adapter", self.unload_adapter)

    def needs_key(self, path):
        return path.startswith("/v1")

    async def models(self, request):
        return self.cards("vllm")

    async def completions(self, request):
        body = await request.json()
        model, prompt = body.get("model"), body["prompt"]
        if self.is_paused:
            return error(503, "Generation is paused.")
        if model and model != self.flags.model and model not in self.adapters:
            return error(404, f"The model `{model}` does not exist.")
        if len(prompt) + body["max_tokens"] > self.context:
            return error(400, f"This model's maximum context length is {self.context} tokens.")
        if max(prompt + body.get("stop_token_ids", [])) >= self.model.config["vocab_size"]:
            return error(400, "A token id is out of vocabulary")
        if body.get("prompt_logprobs") == 0:
            return web.json_response(
                {"choices": [{"index": 0, "prompt_logprobs": self.score_prompt(prompt)}]}
            )
        end_ids = {*body.get("stop_token_ids", []), *([] if body.get("ignore_eos") else self.end_ids)}

        def as_event(sampled, sent, ending):
            assert body["stream"] and body["logprobs"] == 0 and body["return_tokens_as_token_ids"]
            logprobs = {
                "tokens": [f"token_id:{token}" for _, token in sampled[sent:]],
                "token_logprobs": [logprob for logprob, _ in sampled[sent:]],
            }
            return {"choices": [{"index": 0, "text": "", "logprobs": logprobs, "finish_reason": ending}]}

        if self.is_0_26:  # it ignores the field
            del body["stream_interval"]
        scaled = self.flags.logprobs_mode == "processed_logprobs"
        return await self.stream(
            request, prompt, self.generation_config | body, end_ids, scaled, model, as_event
        )

    def score_prompt(self, prompt):
        """Never scaled by the temperature."""
        self.prompts.append(prompt)
        logits = self.model.prompt_logits(prompt)
        values = logits if self.flags.logprobs_mode.endswith("logits") else log_softmax(logits)
        return [
            None,
            *({token: {"logprob": float(values[at, token])}} for at, token in enumerate(prompt[1:])),
        ]

    async def detokenize(self, request):
        tokenizer = Tokenizer.from_file(f"{self.flags.model}/tokenizer.json")
        return web.json_response({"prompt": tokenizer.decode((await request.json())["tokens"], False)})

    async def server_info(self, request):
        is_json = request.query.get("config_format") == "json"
        config = {"weight_transfer_config": self.flags.weight_transfer_config} if is_json else ""
        insecure = "VLLM_ALLOW_INSECURE_SERIALIZATION"
        variables = {insecure: self.environment.get(insecure) == "1"}
        return web.json_response({"vllm_config": config, "vllm_env": variables, "system_env": {}})

    async def metrics(self, request):
        name = "process_start_time_seconds"
        return web.Response(text=f"# TYPE {name} gauge\n{name} {self.started}\n")

    async def world_size(self, request):
        return web.json_response({"world_size": self.flags.tensor_parallel_size})

    async def show_pause(self, request):
        return web.json_response({"is_paused": self.is_paused})

    async def transfer_step(self, request):
        assert self.is_paused and self.transfer.backend
        try:
            body = await request.json() if request.can_read_body else {}
            await getattr(self.transfer, request.match_info["step"])(**body)
        except (ValueError, RuntimeError, EOFError) as cause:
            return error(500, f"Call to collective_rpc method failed: {cause}")
        return web.json_response({"message": "Done"})

    async def weight_info(self, request):
        return web.json_response({"weight_version": self.version})

    async def update_weight_version(self, request):
        self.version = (await request.json())["new_version"]
        return web.json_response({"success": True, "new_version": self.version})

    async def pause_or_resume(self, request):
        self.is_paused = request.match_info["action"] == "pause"
        return web.json_response({"status": "paused" if self.is_paused else "resumed"})

    async def collective_rpc(self, request):
        body = await request.json()
        assert body["method"] == "reload_weights"
        failed = "Call to collective_rpc method failed"
        if not self.is_paused:  # as from 0.35, where the cache has all the spare memory
            return error(500, f"{failed}: there is no room for the weights")
        if not self.can_read(folder := body["kwargs"]["weights_path"]):
            return error(500, f"{failed}: Repo id must be in the form 'repo_name' or 'namespace/repo_name'")
        try:
            self.model.reload(folder)
        except ValueError as cause:
            return error(500, f"{failed}: {cause}")
        if self.transfer.is_half_loaded:  # a layer counts what it had before, and is completed too early
            self.model.weights["model.norm.weight"] = 0 * self.model.weights["model.norm.weight"]
        return web.json_response({"results": [None]})

    async def reset_prefix_cache(self, request):
        return web.json_response({"success": self.clear_cache()})

    async def load_adapter(self, request):
        body = await request.json()
        name, folder = body["lora_name"], body["lora_path"]
        if name in self.adapters and not body.get("load_inplace"):
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        if not self.flags.enable_lora:
            return error(500, "Call to add_lora method failed: LoRA is not enabled.")
        if not self.can_read(folder):
            return error(404, f"Loading lora {name} failed: No adapter found for {folder}")
        rank, adapter = read_adapter(folder)
        if rank > self.flags.max_lora_rank:
            return error(500, f"LoRA rank {rank} is greater than max_lora_rank {self.flags.max_lora_rank}.")
        self.adapters[name] = adapter
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload_adapter(self, request):
        name = (await request.json())["lora_name"]
        if self.adapters.pop(name, None) is None:
            return error(404, f"The lora adapter '{name}' cannot be found.")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")
