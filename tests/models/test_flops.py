"""The FLOPs of a token, against PyTorch's count for the same model in `transformers`."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from runner.assembly import flops_per_token
from tests.support import tiny_config
from tests.support.runs import MOE

LENGTH = 16
SIZES = {"vocab_size": 257, "hidden_size": 32, "num_attention_heads": 4, "head_dim": 8}
# Our overrides, and the same model as `transformers` describes it.
CASES = {
    "only the chosen experts": (
        ("model=llama", "model.kv_heads=2", "model.moe.experts=8", "model.ffn_hidden=10"),
        transformers.MixtralConfig(
            **SIZES,
            num_hidden_layers=4,
            num_key_value_heads=2,
            num_local_experts=8,
            num_experts_per_tok=2,
            intermediate_size=10,
        ),
    ),
    "a dense layer and shared experts": (
        MOE,
        transformers.Glm4MoeConfig(
            **SIZES,
            num_hidden_layers=3,
            num_key_value_heads=1,
            use_qk_norm=True,
            first_k_dense_replace=1,
            intermediate_size=24,
            n_routed_experts=4,
            n_shared_experts=2,
            num_experts_per_tok=2,
            moe_intermediate_size=10,
        ),
    ),
    "latent attention": (
        ("model=deepseek_v3", "model.latent.query_rank=6", "model.ffn_hidden=10"),
        transformers.DeepseekV3Config(
            **SIZES | {"head_dim": 4},
            num_hidden_layers=4,
            num_key_value_heads=4,
            q_lora_rank=6,
            kv_lora_rank=8,
            qk_nope_head_dim=4,
            qk_rope_head_dim=4,
            v_head_dim=4,
            first_k_dense_replace=1,
            intermediate_size=10,
            moe_intermediate_size=10,
            n_routed_experts=8,
            num_experts_per_tok=2,
            n_group=1,
            topk_group=1,
        ),
    ),
}


@pytest.mark.parametrize(("overrides", "their_config"), CASES.values(), ids=CASES)
def test_flops_match_pytorchs_counter(overrides, their_config):
    model = transformers.AutoModelForCausalLM.from_config(
        their_config, attn_implementation="eager", experts_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(LENGTH)[None]).logits.sum().backward()
    # The counter sees only matmuls. PaLM's convention also counts the norms' weights.
    norms = sum(p.numel() for name, p in model.named_parameters() if "norm" in name)
    expected = counter.get_total_flops() / LENGTH + 6 * norms
    assert flops_per_token(tiny_config(*overrides)) == expected
