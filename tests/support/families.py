"""A tiny model of each family, with what sets it apart. Windows are shorter than the tests' texts."""

import torch

from support.models import END_ID, VOCAB_SIZE, tiny_tokenizer

_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END_ID,
}
_WINDOWS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "initializer_range": 0.04,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = _DELTA_NET | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 32}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 24,
    "short_factor": [1.0] * 6,
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}

# Each is a model type, its text settings, and the settings of a vision tower if the hub's models have one.
NAMED = {
    "gemma3": (
        "gemma3",
        _WINDOWS | {"query_pre_attn_scalar": 24},
        _VISION | {"image_size": 32, "patch_size": 2},
    ),
    "gemma4": (
        "gemma4",
        {
            "num_hidden_layers": 4,
            "sliding_window": 11,
            "layer_types": _WINDOWS["layer_types"] * 2,
            "global_head_dim": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "final_logit_softcapping": 3.0,
            "pad_token_id": END_ID,
            "initializer_range": 0.03,
        },
        _VISION | {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 2, "position_embedding_size": 4},
    ),
    "gpt_oss": (
        "gpt_oss",
        _WINDOWS
        | {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 32,
            "rope_parameters": _YARN,
        },
        None,
    ),
    "mistral": ("mistral", {"sliding_window": 11}, None),
    "ministral3": (
        "mistral3",
        {"model_type": "ministral3", "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
        _VISION | {"model_type": "pixtral", "image_size": 8, "patch_size": 2},
    ),
    "phi4": (
        "phi3",
        {
            "hidden_size": 96,
            "head_dim": 24,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
        },
        None,
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, None),
    "olmo3": ("olmo3", _WINDOWS, None),
    "qwen3_vl": (
        "qwen3_vl",
        {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": ("qwen3_5", _QWEN3_5, _QWEN_VISION),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT, None),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}, None),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN3_5 | _SHARED_EXPERT, _QWEN_VISION),
}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "head_dim": 8,
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
# The source never names these.
OTHERS = {
    "gemma2": (
        "gemma2",
        _WINDOWS
        | {
            "attn_logit_softcapping": 0.5,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 16,
            "attn_implementation": "eager",
        },
        None,
    ),
    "granite": (
        "granite",
        {"logits_scaling": 2.0, "attention_multiplier": 0.4, "residual_multiplier": 0.7},
        None,
    ),
    "gpt2": ("gpt2", {}, None),
    "phi": ("phi", {}, None),
    "deepseek_v3": ("deepseek_v3", _LATENT, None),
}
FAMILIES = NAMED | OTHERS
# Its text model is a plain Llama, so only tests of images take it.
_SMOLVLM = {"smolvlm": ("idefics3", {"model_type": "llama"}, _VISION | {"image_size": 8, "patch_size": 2})}
MIXTURES = ["gpt_oss", "qwen3_next", "qwen3_moe", "qwen3_5_moe", "deepseek_v3"]
# The heads of Gemma 4 E2B, gpt-oss and Qwen3.5-4B, which need other blocks in the kernels.
REAL_HEADS = {
    "gemma4": {
        "head_dim": 256,
        "global_head_dim": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "sliding_window": 128,
    },
    "gpt_oss": {"head_dim": 64, "num_attention_heads": 16, "sliding_window": 128, "initializer_range": 0.04},
    "qwen3_5": {
        "head_dim": 256,
        "num_attention_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "initializer_range": 0.04,
        "rope_parameters": _MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
}


def tiny_family(name, seed=0, outer=(), tower=(), **overrides):
    """In the class that the hub's checkpoints of that family have. `overrides` are the text model's."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    model_type, text, vision = (FAMILIES | _SMOLVLM)[name]
    text = _TEXT | text | overrides
    attention = (
        {"attn_implementation": text.pop("attn_implementation")} if "attn_implementation" in text else {}
    )
    torch.manual_seed(seed)
    if vision:
        config = AutoConfig.for_model(
            model_type,
            text_config=text,
            vision_config=vision | dict(tower),
            eos_token_id=END_ID,
            **dict(outer),
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **text), **attention)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith(
                "A_log"
            ):  # at first nearly all is forgotten at once, which would hide a lost state
                parameter.copy_(torch.linspace(-5, -1, len(parameter)))
            elif name == "gemma4" and key.endswith("q_norm.weight"):  # nothing else scales its scores
                parameter.normal_(1, 0.1).mul_(len(parameter) ** -0.5)
            elif key.endswith("mm_input_projection_weight"):  # zero at first, so every image would look alike
                parameter.normal_(std=0.2)
            elif parameter.ndim == 1 or key.endswith("_bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
            elif "embed_tokens" in key or "conv1d" in key:
                parameter.normal_(std=0.4 if "conv1d" in key else 0.1)
    return model.eval()


def save_tiny_family(folder, name, **overrides):
    tiny_family(name, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
