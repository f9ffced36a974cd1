"""The dimensions of the two large models, and the tensors that their releases hold."""

import torch

from tests.support.models.quantizers import CONFIGS

QWEN_TEXT = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "num_hidden_layers": 60,
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
    "mtp_num_hidden_layers": 1,
}
QWEN = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "text_config": QWEN_TEXT,
    "quantization_config": CONFIGS["modelopt"]
    | {"ignore": ["lm_head", "*.mlp.shared_expert.*", "model.language_model.*_attn*", "mtp.layers.0*"]},
}
KIMI_TEXT = {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "max_position_embeddings": 262144,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 18432,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 1,
    "topk_group": 1,
}
KIMI = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "text_config": KIMI_TEXT
    | {
        "quantization_config": CONFIGS["int4"]
        | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]}
    },
}
KIMI_DRAFTER = {
    "architectures": ["DFlashDraftModel"],
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 6,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "block_size": 8,
    "dflash_config": {"mask_token_id": 163838},
}
KIMI_EAGLE3 = {key: value for key, value in KIMI_TEXT.items() if key.endswith(("_rank", "_dim", "_size", "_heads"))} | {
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "num_hidden_layers": 1,
    "fc_norm": True,
    "norm_output": True,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 30, 58]},
}


def listing(model_class, text_config, rename, pack):
    """Meta tensors by name: those of transformers' own model, with each routed expert as `pack` stores it."""
    with torch.device("meta"):
        model = model_class(model_class.config_class(**text_config))
    tensors = {}
    for name, tensor in model.state_dict().items():
        experts, _, part = rename(name).rpartition(".")
        if not experts.endswith(".experts"):
            tensors[rename(name)] = tensor.bfloat16()
            continue
        parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        stored = {
            key: torch.empty(shape, dtype=dtype, device="meta")
            for key, (shape, dtype) in pack(tensor.shape[1] // len(parts), tensor.shape[2]).items()
        }
        tensors |= {
            f"{experts}.{n}.{p}.{key}": t for n in range(len(tensor)) for p in parts for key, t in stored.items()
        }
    return tensors


def as_nvfp4(rows, columns):
    scalars = dict.fromkeys(["weight_scale_2", "input_scale"], ((), torch.float32))
    scales = ((rows, columns // 16), torch.float8_e4m3fn)
    return {"weight": ((rows, columns // 2), torch.uint8), "weight_scale": scales, **scalars}


def as_int4(rows, columns):
    return {
        "weight_packed": ((rows, columns // 8), torch.int32),
        "weight_scale": ((rows, columns // 32), torch.bfloat16),
        "weight_shape": ((2,), torch.int32),
    }
