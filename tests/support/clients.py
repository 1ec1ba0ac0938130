"""The agents on the clients' page, run with real clients that are installed apart from Etude."""

import asyncio
import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "clients.md"
# Each client's agent, and the file that shows that the client is installed.
CLIENTS = {
    "codex": ("codex_agent.py", "node_modules/.bin/codex"),
    "claude": ("claude_agent.py", "node_modules/.bin/claude"),
    "ai_sdk": ("ai_sdk_agent.mjs", "node_modules/ai"),
    "dspy": ("dspy_agent.py", "venv/bin/python"),
}


class RealClient:
    """Skips the test unless the client is installed, and can reach nothing but this process's servers."""

    def __init__(self, name, folder, changes=None):
        file, marker = CLIENTS[name]
        root = Path(os.environ.get("ETUDE_TEST_CLIENTS", ""))
        if not root.is_absolute() or not (root / marker).exists():
            pytest.skip(f"needs {marker} in the folder ETUDE_TEST_CLIENTS; see CONTRIBUTING.md")
        if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
            pytest.skip("needs a network namespace with only loopback; see CONTRIBUTING.md")
        self.folder, self.file = folder, folder / file
        (folder / "home").mkdir(parents=True)
        (folder / "node_modules").symlink_to(root / "node_modules")
        [source] = re.findall(rf"```\w+\n(\S+ {file}\n.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
        for old, new in (changes or {}).items():
            assert old in source
            source = source.replace(old, new)
        self.file.write_text(source)
        program = {"ai_sdk": "node", "dspy": str(root / marker)}.get(name, sys.executable)
        self.command = [program, str(self.file)]
        self.env = {"HOME": str(folder / "home"), "PATH": f"{root}/node_modules/.bin:{os.environ['PATH']}"}

    async def ask(self, served, *arguments):
        """One episode. Returns the answer."""
        key = served.session.key
        env = {"OPENAI_BASE_URL": served.gateway.base_url, "OPENAI_API_KEY": key}
        env |= {"ANTHROPIC_BASE_URL": served.gateway.root_url, "ANTHROPIC_API_KEY": key}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            *self.command, *arguments, env=self.env | env, cwd=self.folder, start_new_session=True, **pipes
        )
        try:
            async with asyncio.timeout(120):
                answer, log = await process.communicate(json.dumps({"question": "What is 40 + 2?"}).encode())
        finally:
            if process.returncode is None:
                os.killpg(process.pid, 9)
                await process.wait()
        assert process.returncode == 0, (answer, log.decode()[-2000:], served.session.client_error)
        return answer.decode().strip()


def save_tool_user(folder, call, answers):
    """A Llama whose weights are set by hand: it says `call` until it sees a result, then any of `answers`.

    Each turn is one token. A random model would never call a tool, and teaching one to would take minutes.
    """
    import torch

    from support.models import END_ID, tiny_model, tiny_tokenizer

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(texts := ["</tool_response>", call, *answers])
    result, *turns = tokenizer.convert_tokens_to_ids(texts)
    model = tiny_model(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=32768,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
    )
    always, is_result, is_turn, saw_result = range(4)  # the meanings of the hidden state's dimensions
    unrotated = 7  # a head's slowest frequency
    attention, embedding = model.model.layers[0].self_attn, model.model.embed_tokens.weight
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)
        embedding[:, always] = embedding[result, is_result] = embedding[turns, is_turn] = 1
        attention.q_proj.weight[unrotated, always] = attention.k_proj.weight[unrotated, is_result] = 6
        attention.v_proj.weight[0, is_result] = 1
        attention.o_proj.weight[saw_result, 0] = 0.5
        model.lm_head.weight[turns[0], always] = 8
        model.lm_head.weight[turns[1:], saw_result] = 16
        model.lm_head.weight[END_ID, is_turn] = 32
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
