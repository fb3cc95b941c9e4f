"""Small random DeepSeek-V3, OLMo 3 and SmolLM3 models, whose layers aren't all alike."""

import copy
import json

import torch
import transformers

from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support.theirs import LLAMA, YARN

FULL, SLIDING = "full_attention", "sliding_attention"
COMMON = LLAMA | {"num_hidden_layers": 4, "pad_token_id": None}
DEEPSEEK = COMMON | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 14,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 7,
    "qk_rope_head_dim": 6,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 12,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "rms_norm_eps": 1e-2,  # which the latents' norms don't use
}
MODELS = {
    "deepseek": (
        "deepseek_v3",
        DEEPSEEK
        | {"rope_parameters": YARN | {"rope_theta": 50.0, "mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "deepseek_lite": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 16, "num_hidden_layers": 2}
        | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "first_k_dense_replace": 0},
    ),
    "olmo3": (
        "olmo3",
        COMMON
        | {"sliding_window": 5}
        | {
            "rope_parameters": {
                FULL: YARN | {"rope_theta": 1000.0, "attention_factor": 1.2},
                SLIDING: {"rope_type": "default", "rope_theta": 50.0},
            }
        },
    ),
    "smollm3": (
        "smollm3",
        COMMON
        | {"no_rope_layers": [0, 1, 1, 0, 1], "use_sliding_window": True, "sliding_window": 5}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    ),
}


def save_random(kind, folder, dtype=torch.float32, **changes):
    """Norms and the routers' biases are random too, so that leaving one out would show."""
    model_type, fields = MODELS[kind]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm" in name), 0.2, generator=generator)
    model.save_pretrained(folder)
    byte_tokenizer().save(folder)
    return folder


def edit_config(folder, *removed, **added):
    fields = json.loads((folder / "config.json").read_text())
    kept = {name: value for name, value in fields.items() if name not in removed}
    (folder / "config.json").write_text(json.dumps(kept | added))
    return kept | added
