"""The benchmarks' models. None ever draws its end token, so every reply has the full length."""

import concurrent.futures
import multiprocessing

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_1_7B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
_SMALL = QWEN3_1_7B | {
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_UNUSED_TOKEN = "<empty_output>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"  # noqa: E501


def model_for(arguments, small=False):
    """For a GPU a random Qwen3-1.7B; for a CPU SmolLM2-135M, or a `small` one. All have its tokenizer."""
    name, shape = (
        ("qwen", QWEN3_1_7B) if arguments.device == "cuda" else ("small", _SMALL) if small else ("smol", None)
    )
    folder = arguments.models / name
    if not (folder / "tokenizer.json").exists():
        in_own_process(_write, folder, arguments.device, shape)
    return folder


def in_own_process(function, *arguments):
    """So that its GPU memory is free again afterwards."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write(folder, device, shape):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, eos_token=_UNUSED_TOKEN)
    tokenizer.chat_template = _TEMPLATE
    torch.manual_seed(0)
    if shape is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    else:
        with torch.device(device), torch.no_grad():
            config = transformers.Qwen3Config(**shape)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            # Makes the ids that the tokenizer knows the likely ones, so that replies are text of full length.
            model.lm_head.weight[len(tokenizer.added_tokens_decoder) : len(tokenizer)] *= 3
    model.config.eos_token_id = tokenizer.eos_token_id
    model.generation_config = transformers.GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
