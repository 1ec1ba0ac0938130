"""The benchmarks' models. They hardly ever draw their end token, so replies have the full length."""

import concurrent.futures
import multiprocessing

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN3_1_7B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,  # the real model needs YaRN past 40,960, which costs nothing
    "tie_word_embeddings": True,
}
# Wider models start from smaller weights, so that their logits, and the rounding in them, are no larger.
_QWEN3_4B = QWEN3_1_7B | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "initializer_range": 0.018,
}
_QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
    "initializer_range": 0.014,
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
_QWEN3_5_2B = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_UNUSED_TOWER = {
    "depth": 1,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_heads": 4,
    "out_hidden_size": 2048,
}
_GEMMA3_1B = {
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
}
# It has 1.5B weights, of which a token uses 0.6B.
_MIXTURE = QWEN3_1_7B | {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
}
_LFM2_1_2B = {
    "vocab_size": 65536,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "block_auto_adjust_ff_dim": False,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}
# Each is a model type and its settings. LFM2 takes the plain path.
FAMILIES = {
    "qwen3": ("qwen3", QWEN3_1_7B),
    "qwen3-4b": ("qwen3", _QWEN3_4B),
    "qwen3-8b": ("qwen3", _QWEN3_8B),
    "qwen3.5": (
        "qwen3_5",
        {"text_config": _QWEN3_5_2B, "vision_config": _UNUSED_TOWER, "tie_word_embeddings": True},
    ),
    "gemma3": ("gemma3_text", _GEMMA3_1B),
    "qwen3-moe": ("qwen3_moe", _MIXTURE),
    "lfm2": ("lfm2", _LFM2_1_2B),
}
_UNUSED_TOKEN = "<empty_output>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"  # noqa: E501


def model_for(arguments, small=False):
    """For a GPU a random one of `--family`; for a CPU SmolLM2-135M, or a `small` one. One tokenizer."""
    if arguments.device == "cuda":
        name, shape = arguments.family, FAMILIES[arguments.family]
    else:
        name, shape = ("small", ("qwen3", _SMALL)) if small else ("smol", None)
    return _written(arguments, name, shape)


def larger_model_for(arguments):
    """A teacher for the `small` model: for a GPU a random one of Qwen3-8B's shape."""
    if arguments.device == "cuda":
        return _written(arguments, "qwen3-8b", FAMILIES["qwen3-8b"])
    return model_for(arguments)


def vision_model_for(arguments):
    """SmolVLM-256M with its real weights. For a CPU it takes an image as one tile, and not as 17."""
    folder = arguments.models / f"smolvlm-{arguments.device}"
    if not (folder / "tokenizer.json").exists():
        in_own_process(_write_vision_model, folder, arguments.device == "cuda")
    return folder


def _write_vision_model(folder, splits_images):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM)
    processor.image_processor.do_image_splitting = splits_images
    processor.tokenizer.eos_token = _UNUSED_TOKEN
    template = processor.chat_template.replace("<end_of_utterance>", "")
    processor.chat_template = processor.tokenizer.chat_template = template
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM)
    model.generation_config = transformers.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _written(arguments, name, shape):
    folder = arguments.models / name
    if not (folder / "tokenizer.json").exists():
        in_own_process(_write, folder, arguments.device, shape)
    return folder


def in_own_process(function, *arguments):
    """So that its GPU memory is free again afterwards."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def random_model(model_type, settings, device):
    import torch
    import transformers

    has_tower = "vision_config" in settings
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    with torch.device(device):
        return kind.from_config(
            transformers.AutoConfig.for_model(model_type, **settings), dtype=torch.bfloat16
        )


def _write(folder, device, shape):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, eos_token=_UNUSED_TOKEN)
    tokenizer.chat_template = _TEMPLATE
    torch.manual_seed(0)
    if shape is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    else:
        model = random_model(*shape, device)
    if shape and shape[0] == "qwen3":
        # Makes the ids that the tokenizer knows the likely ones, so that replies are text of full length.
        model.lm_head.weight.data[len(tokenizer.added_tokens_decoder) : len(tokenizer)] *= 3
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    model.generation_config = transformers.GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
