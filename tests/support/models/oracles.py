"""The published EAGLE-3 and DFlash implementations, and tiny random checkpoints in their formats."""

import copy
import importlib
import importlib.util
import json
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

from tests.support.models.checkpoints import YARN, oracle

HIDDEN, VOCABULARY = 56, 258  # Those of the tiny Llama.
SIZES = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "intermediate_size": 70,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "max_position_embeddings": 256,
}
EAGLE3 = SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "draft_vocab_size": 100}
DFLASH = SIZES | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_target_layers": 3}
DFLASH |= {"num_hidden_layers": 2, "block_size": 5, "dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 2]}}
_HEADS = {"markov_rank": 12, "enable_confidence_head": True, "confidence_head_with_markov": True}
DSPARK = DFLASH | {"architectures": ["DSparkDraftModel"], "dflash_config": DFLASH["dflash_config"] | _HEADS}
_SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 6}
DFLASH2 = DFLASH | {"architectures": ["DFlash2DraftModel"], "dflash_config": DFLASH["dflash_config"] | _SELECTOR}
LATENT_EAGLE3 = {key: value for key, value in SIZES.items() if key != "head_dim"} | {
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "model_type": "kimi_k2",
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    "fc_norm": True,
    "norm_output": True,
    "eagle_aux_hidden_state_layer_ids": [0, 1, 3],
}


def specforge_module(module):
    """Imported without the rest of its package, which needs a GPU stack."""
    name = "specforge.modeling.draft"
    if name not in sys.modules:
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(Path(importlib.util.find_spec("specforge").origin).parent / "modeling/draft")]
        sys.modules["specforge.distributed"] = sys.modules["specforge.utils"] = mock.Mock()
    with warnings.catch_warnings(action="ignore"), mock.patch("torch.compile", lambda f=None, **_: f or (lambda g: g)):
        return importlib.import_module(f"{name}.{module}")


def specforge_model(config):
    module = specforge_module("llama3_eagle")
    settings = {key: value for key, value in config.items() if key not in ("norm_output", "dtype")}
    return module.LlamaForCausalLMEagle3(transformers.LlamaConfig(**settings)).eval()


def dflash_model(config):
    (name,), settings = config["architectures"], {k: copy.deepcopy(v) for k, v in config.items() if k != "dtype"}
    module = specforge_module("dspark") if "DSpark" in name else importlib.import_module("dflash.model")
    return getattr(module, name)(transformers.Qwen3Config(**settings)).eval()


def randomize(module):
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.3 * noise if parameter.ndim == 1 else 1.5 * noise * parameter.shape[1] ** -0.5
    return module


def reduced_vocabulary(size):
    """The target's ids, and the tensors that publish them."""
    ids = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(2))[:size].sort().values
    return ids, {"d2t": ids - torch.arange(size), "t2d": torch.isin(torch.arange(VOCABULARY), ids)}


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


_FURTHER_TENSORS = {
    "DSPARK": {f"markov_head.markov_w{n}.weight": (VOCABULARY, 12) for n in (1, 2)},
    "DFlash2": {
        **{f"candidate_selector.{name}_codebook": (VOCABULARY, 12) for name in ("predecessor", "successor")},
        "candidate_selector.hidden_projection.weight": (12, HIDDEN),
        **{
            f"layers.{layer}.{half}_conv.{name}": shape
            for layer in (0, 1)
            for half in ("attention", "mlp")
            for name, shape in [("base_kernel", (2, 2, HIDDEN)), ("kernel_projection.weight", (28, HIDDEN))]
        },
    },
}


def write_random_drafter(folder, algorithm):
    """For the tiny Llama, from transformers' layers alone."""
    if algorithm == "latent EAGLE3":
        return save(folder, LATENT_EAGLE3, LatentEagle3Oracle(LATENT_EAGLE3).tensors())
    config = {"EAGLE3": EAGLE3 | {"draft_vocab_size": VOCABULARY}, "DSPARK": DSPARK, "DFlash2": DFLASH2}.get(
        algorithm, DFLASH
    )
    module, sizes = torch.nn.Module(), {name: config[name] for name in SIZES}
    module.norm = LlamaRMSNorm(HIDDEN)
    if algorithm == "EAGLE3":
        module.fc, module.lm_head = (
            torch.nn.Linear(*shape, False) for shape in [(3 * HIDDEN, HIDDEN), (HIDDEN, VOCABULARY)]
        )
        module.midlayer = layer = LlamaDecoderLayer(transformers.LlamaConfig(**sizes), 0)
        layer.hidden_norm = LlamaRMSNorm(HIDDEN)
        for name in "q_proj", "k_proj", "v_proj":  # They read the embedding beside the features.
            setattr(
                layer.self_attn, name, torch.nn.Linear(2 * HIDDEN, getattr(layer.self_attn, name).out_features, False)
            )
    else:
        module.fc, module.hidden_norm = torch.nn.Linear(2 * HIDDEN, HIDDEN, False), LlamaRMSNorm(HIDDEN)
        module.layers = transformers.Qwen3Model(transformers.Qwen3Config(**sizes)).layers
    vocabulary = reduced_vocabulary(VOCABULARY)[1] if algorithm == "EAGLE3" else {}
    generator, shapes = torch.Generator().manual_seed(3), _FURTHER_TENSORS.get(algorithm, {})
    further = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return save(folder, config, randomize(module).state_dict() | vocabulary | further)


def as_speculators(kind, config, **settings):
    layers = {key: value for key, value in config.items() if key in SIZES or key in ("model_type", "layer_types")}
    return {"speculators_model_type": kind, "transformer_layer_config": layers, **settings}


class Eagle3Oracle:
    """SpecForge's model. What only other layouts have is put around it, from transformers' parts."""

    def __init__(self, config):
        self.config, self.model = config, randomize(specforge_model(config))
        self.extra = torch.nn.Module()
        if config.get("norm_before_fc"):
            self.extra.input_norm = LlamaRMSNorm(3 * HIDDEN, config["rms_norm_eps"])
        self.model.config._attn_implementation = "sdpa"
        further = range(1, config["num_hidden_layers"])
        self.extra.layers = torch.nn.ModuleDict({str(i): LlamaDecoderLayer(self.model.config, i) for i in further})
        randomize(self.extra)

    def tensors(self):
        return (
            self.model.state_dict() | self.extra.state_dict() | reduced_vocabulary(self.config["draft_vocab_size"])[1]
        )

    @torch.no_grad()
    def logits(self, tokens, hidden, branch=(), unseen=()):
        """After the anchor, which ends `tokens`, and these drafts. It has no entries at the `unseen` positions."""
        model, taps = self.model, hidden.flatten(1)[None]
        features = model.project_hidden_states(
            self.extra.input_norm(taps) if self.config.get("norm_before_fc") else taps
        )
        for depth in range(len(branch) + 1):
            x = self._layers(model.embed_input_ids(torch.tensor([[*tokens[1:], *branch[:depth]]])), features, unseen)
            features = torch.cat([features, (model.norm(x) if self.config.get("norm_output") else x)[:, -1:]], dim=1)
        return model.compute_logits(x)[0, -1]

    def _layers(self, embeddings, features, unseen):
        count = features.shape[1]
        positions, mask = torch.arange(count)[None], torch.full((count, count), -1e9).triu(1)
        mask[:, [position - 1 for position in unseen if position]] = -1e9
        x = features
        if self.config.get("norm_before_residual"):
            x = self.model.midlayer.hidden_norm(features)
            with mock.patch.object(self.model.midlayer.hidden_norm, "forward", lambda same: same):
                x = self.model.backbone(embeddings, x, None, mask[None, None], positions)
        else:
            x = self.model.backbone(embeddings, x, None, mask[None, None], positions)
        angles = LlamaRotaryEmbedding(self.model.config)(x, positions)
        for layer in self.extra.layers.values():
            x = layer(x, attention_mask=mask[None, None], position_embeddings=angles)
        return x


class LatentEagle3Oracle(torch.nn.Module):
    """Transformers' latent attention and MLP, in EAGLE-3.1's layer."""

    def __init__(self, config):
        super().__init__()
        self.config, eps = config, config["rms_norm_eps"]
        settings = {key: copy.deepcopy(value) for key, value in config.items() if key != "model_type"}
        narrow, wide = (transformers.DeepseekV3Config(**settings | {"hidden_size": n * HIDDEN}) for n in (1, 2))
        wide._attn_implementation = "eager"
        self.embed_tokens = torch.nn.Embedding(VOCABULARY, HIDDEN)
        self.fc, self.lm_head = torch.nn.Linear(3 * HIDDEN, HIDDEN, False), torch.nn.Linear(HIDDEN, VOCABULARY, False)
        self.fc_norm = torch.nn.ModuleList(LlamaRMSNorm(HIDDEN, eps) for _ in range(3))
        self.norm, self.layers = LlamaRMSNorm(HIDDEN, eps), torch.nn.ModuleList([layer := torch.nn.Module()])
        for name in "input_layernorm", "hidden_norm", "post_attention_layernorm":
            setattr(layer, name, LlamaRMSNorm(HIDDEN, eps))
        layer.self_attn, layer.mlp = deepseek.DeepseekV3Attention(wide, 0), deepseek.DeepseekV3MLP(narrow)
        attention, self.rotary = layer.self_attn, deepseek.DeepseekV3RotaryEmbedding(wide)
        attention.o_proj = torch.nn.Linear(attention.o_proj.in_features, HIDDEN, False)
        attention.q_a_layernorm.variance_epsilon = attention.kv_a_layernorm.variance_epsilon = eps
        randomize(self)

    def tensors(self):
        return self.state_dict()

    @torch.no_grad()
    def logits(self, tokens, hidden, branch=(), unseen=()):
        """As `Eagle3Oracle.logits`."""
        (layer,) = self.layers
        features = self.fc(torch.cat([norm(hidden[:, j]) for j, norm in enumerate(self.fc_norm)], dim=1))[None]
        for depth in range(len(branch) + 1):
            embeddings, count = self.embed_tokens(torch.tensor([[*tokens[1:], *branch[:depth]]])), features.shape[1]
            mask = torch.full((count, count), -1e9).triu(1)
            mask[:, [position - 1 for position in unseen if position]] = -1e9
            inputs = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(features)], dim=2)
            angles = self.rotary(inputs, torch.arange(count)[None])
            x = features + layer.self_attn(inputs, position_embeddings=angles, attention_mask=mask[None, None])[0]
            x = self.norm(x + layer.mlp(layer.post_attention_layernorm(x)))
            features = torch.cat([features, x[:, -1:]], dim=1)
        return self.lm_head(x)[0, -1]


class DFlashOracle:
    def __init__(self, config, target):
        self.model, self.target = randomize(dflash_model(config)), oracle(target)
        self.mask_embedding = self.target.get_input_embeddings().weight[self.model.mask_token_id]
        self.scale = config["dflash_config"].get("input_embedding_scale", 1)

    @torch.no_grad()
    def logits(self, tokens, hidden, unseen=()):
        """[block, vocabulary], the anchor's row first."""
        return self.model.compute_logits(self.block(tokens, hidden, unseen), self.target.lm_head)[0]

    @torch.no_grad()
    def block(self, tokens, hidden, unseen=()):
        """[1, block, width], after the final norm."""
        anchor, size = self.target.get_input_embeddings().weight[tokens[-1]], self.model.block_size
        seen = [position for position in range(len(hidden)) if position not in unseen]
        return self.model(
            position_ids=torch.tensor([[*seen, *range(len(hidden), len(hidden) + size)]]),
            noise_embedding=self.scale * torch.stack([anchor, *[self.mask_embedding] * (size - 1)])[None],
            target_hidden=hidden[seen].flatten(1)[None],
        )
