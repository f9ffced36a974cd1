import pytest

from draftwood import ConfigError, EngineConfig
from draftwood.drafters.dflash.format import BlockMask, DFlashFormat
from draftwood.drafters.eagle.format import Eagle3Format, _read_layers
from draftwood.drafters.published import read_format
from draftwood.launch.cli.offline import Offline
from tests.support.models.oracles import DFLASH, DSPARK, EAGLE3, LATENT_EAGLE3, SIZES, as_speculators, save

QWEN, KIMI = _read_layers(SIZES | {"num_hidden_layers": 36}), _read_layers(LATENT_EAGLE3 | {"num_hidden_layers": 61})


def dflash(top=None, **nested):
    return DFLASH | {"dflash_config": {"mask_token_id": 7, **nested}} | (top or {})


@pytest.mark.parametrize(
    ("config", "kind", "taps", "shift"),
    [
        (EAGLE3, Eagle3Format, (2, 18, 33), 1),
        (EAGLE3 | {"architectures": ["LlamaForCausalLM"], "eagle_config": None}, Eagle3Format, (2, 18, 33), 1),
        (EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 11, 21]}}, Eagle3Format, (2, 12, 22), -1),
        (EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [1, 11, 21]}, Eagle3Format, (1, 11, 21), 1),
        (as_speculators("eagle3", EAGLE3, eagle_aux_hidden_state_layer_ids=None), Eagle3Format, (2, 18, 33), 1),
        (DFLASH, DFlashFormat, (1, 3), -1),
        (dflash({"num_hidden_layers": 5}), DFlashFormat, (2, 10, 18, 26, 34), -1),
        (dflash({"num_hidden_layers": 1}, projector_type="dflash"), DFlashFormat, (19,), -1),
        (as_speculators("dflash", DFLASH, mask_token_id=0, aux_hidden_state_layer_ids=[4]), DFlashFormat, (4,), 1),
    ],
)
def test_types_and_taps(config, kind, taps, shift):
    found = read_format(config, QWEN)
    assert (type(found), found.taps, found.other_numbering) == (kind, taps, shift)


@pytest.mark.parametrize(
    ("nested", "top", "taps"),
    [
        ([1, 29, 57], None, (2, 30, 58)),
        ([2, 30, 58], None, (2, 30, 58)),
        ([2, 30, 58], [2, 30, 58], (2, 30, 58)),
        ([-1, 44, 57], [0, 45, 58], (0, 45, 58)),
        ([2, 30, 58], [3, 31, 59], (3, 31, 59)),
    ],
    ids=["TorchSpec's", "published", "in both places", "distilled", "distilled with other layers"],
)
@pytest.mark.parametrize("config", [EAGLE3, LATENT_EAGLE3], ids=["Llama's attention", "latent attention"])
def test_drafters_for_kimi_number_their_taps_in_either_way(config, nested, top, taps):
    key = "eagle_aux_hidden_state_layer_ids"
    assert read_format(config | {"eagle_config": {key: nested}, key: top}, KIMI).taps == taps
    assert read_format(config | {"eagle_config": {key: nested}}, QWEN).taps[0] == nested[0] + 1


@pytest.mark.parametrize(
    ("config", "depth"),
    [
        (DSPARK, 5),
        (DFLASH | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0}, 5),
        (DSPARK | {"sample_from_anchor": False}, 4),
        (as_speculators("dspark", DFLASH, mask_token_id=0, block_size=5), 4),
        (as_speculators("dspark", DFLASH, mask_token_id=0, block_size=5, sample_from_anchor=True), 5),
    ],
)
def test_every_row_of_a_dspark_block_predicts(config, depth):
    assert read_format(config, QWEN).depth == depth


def test_an_ordinary_model_is_none_of_them():
    assert read_format(SIZES | {"architectures": ["DeepseekV3ForCausalLM"], "kv_lora_rank": 8}, QWEN) is None


@pytest.mark.parametrize(
    ("config", "masks"),
    [
        (dflash(causal=True), [(True, None)] * 2),
        (dflash({"is_causal": False}, causal=True), [(False, None)] * 2),
        (dflash(use_swa=True, swa_window_size=9), [(False, 9)] * 2),
        (
            dflash(
                {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4},
                sliding_window_non_causal=1,
            ),
            [(False, 4), (False, None)],
        ),
    ],
)
def test_dflash_masks(config, masks):
    assert read_format(config, QWEN).masks == tuple(BlockMask(*mask) for mask in masks)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (DSPARK | {"architectures": ["Gemma4DSparkModel"]}, {}, "type, Gemma4DSparkModel, is not"),
        (DSPARK | {"kv_lora_rank": 8}, {}, "DSparkDraftModel with latent attention"),
        (DSPARK | {"rope_is_neox_style": False}, {}, "rope_is_neox_style false is not"),
        (dflash(markov_rank=8, markov_head_type="rnn"), {}, "markov_head_type rnn is not"),
        (dflash({"no_rope_layers": [1]}), {}, "no_rope_layers is not"),
        (dflash(conv_kernel_size=2, conv_group_size=16), {}, "does not divide"),
        (DFLASH, {"speculative_algorithm": "DSPARK"}, "DDTREE or DFLASH, not DSPARK"),
        (dflash(projector_type="domino"), {}, "type, Domino, is not"),
        (dflash(projector_type="novel"), {}, "type, novel, is not"),
        (EAGLE3 | {"architectures": ["PEagleDraftModel"]}, {}, "type, P-EAGLE, is not"),
        (SIZES | {"architectures": ["EagleLlamaForCausalLM"]}, {}, "type, EagleLlamaForCausalLM, is not"),
        (as_speculators("mtp", EAGLE3, draft_vocab_size=9), {}, "type, mtp, is not"),
        (dflash(attention_sink_bias=True, causal_head=True), {}, "attention_sink_bias, causal_head is not"),
        (dflash({"partial_rotary_factor": 0.5}), {}, "partial_rotary_factor"),
        (DFLASH | {"dflash_config": {}}, {}, "lacks 'mask_token_id'"),
        (DFLASH | {"dflash_config": [1]}, {}, "inconsistent"),
        (dflash(mask_token_id=258), {}, "out of range"),
        (DFLASH | {"vocab_size": 300}, {}, "300 tokens, and the target has 258"),
        (DFLASH | {"hidden_size": 64}, {}, "64 hidden features"),
        (DFLASH | {"num_target_layers": 36}, {}, "36 layers, and the target has 3"),
        (dflash(target_layer_ids=[1, 3]), {}, "output of layer 3"),
        (DFLASH, {"speculative_target_layer_ids": [1]}, "reads 2 layers"),
        (DFLASH, {"speculative_target_layer_ids": "0,x"}, "must be layer numbers"),
        (DFLASH, {"speculative_algorithm": "EAGLE3"}, "DDTREE or DFLASH, not EAGLE3"),
        (EAGLE3, {"speculative_algorithm": "STANDALONE"}, "EAGLE3, not STANDALONE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_used_is_refused_by_name(tiny, tmp_path, config, settings, message):
    with pytest.raises(ConfigError, match=message):
        Offline(EngineConfig(model=tiny, **settings)).drafter(speculative_draft_model_path=save(tmp_path, config, {}))


@pytest.mark.parametrize("ids", ["1,-1", "[1, -1]", "1 -1", [1, -1], (1, -1)])
def test_the_setting_names_layers_by_their_outputs(tiny, tmp_path, ids):
    offline = Offline(EngineConfig(model=tiny, speculative_target_layer_ids=ids))
    found = offline.drafter(speculative_draft_model_path=save(tmp_path, DFLASH, {}))
    assert (found.name, found.taps) == ("DDTREE", (2, 0))
    with pytest.raises(ConfigError, match="drop --speculative-target-layer-ids"):
        offline.drafter()
