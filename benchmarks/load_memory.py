"""Each rank's peak memory while it loads a random 2 GB NVFP4 checkpoint: python benchmarks/load_memory.py [TP ...]"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import draftwood

LAYERS, EXPERTS, HIDDEN, WIDTH, VOCABULARY = 9, 128, 2048, 512, 8192
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def plain(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    return {f"{name}.weight": (torch.randn(shape) * shape[-1] ** -0.5).bfloat16() for name, shape in shapes.items()}


def layer(index: int) -> dict[str, torch.Tensor]:
    shapes: dict[str, tuple[int, ...]] = {"mlp.gate": (EXPERTS, HIDDEN), "self_attn.o_proj": (HIDDEN, 512)}
    shapes |= {f"self_attn.{part}_proj": (rows, HIDDEN) for part, rows in {"q": 512, "k": 256, "v": 256}.items()}
    shapes |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (64,))
    tensors = plain(shapes | dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (HIDDEN,)))
    for expert in range(EXPERTS):
        for part, (rows, columns) in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
            name = f"mlp.experts.{expert}.{part}_proj.weight"
            tensors[name] = torch.empty(rows, columns // 16, dtype=torch.int64).random_().view(torch.uint8)
            tensors[f"{name}_scale"] = torch.ones(rows, columns // 16).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_2"] = torch.tensor(0.01)
    return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}


def write(folder: Path) -> None:
    """As one file, which is the hardest case."""
    tensors = plain({"model.norm": (HIDDEN,)} | dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, HIDDEN)))
    for index in range(LAYERS):
        tensors |= layer(index)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    print(f"The checkpoint has {(folder / 'model.safetensors').stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model:
        write(Path(model))
        for size in map(int, sys.argv[1:] or ["1", "2"]):
            with draftwood.Engine(model, tp_size=size, device="cpu", speculative_algorithm="NONE") as engine:
                for rank in engine.stats()["processes"][1:]:
                    # The peak of all that was resident, mapped files included, and so above that of private memory.
                    found = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{rank['pid']}/status").read_text())
                    shard, peak = rank["weight_bytes"] / 1e6, int(found[0]) * 1024 / 1e6
                    print(f"TP={size}, rank {rank['rank']}: shard {shard:.0f} MB, peak {peak:.0f} MB")
                began = time.perf_counter()
                engine.generate([1], max_tokens=64)
                print(f"TP={size}: {64 / (time.perf_counter() - began):.1f} tokens/s")
