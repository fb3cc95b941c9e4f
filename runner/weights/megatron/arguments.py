"""From the `args` that Megatron-LM saved to the `model.*` keys of the same architecture."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from runner.config import keys
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.errors import InputError, first_invalid
from runner.weights.megatron.formats import MegatronCheckpoint

Args = Mapping[str, Any]
Keys = dict[str, Any]  # our `model.*` keys, dotted and without that prefix

# The family with each kind of positions and of norms.
FAMILIES = {
    ("learned_absolute", "LayerNorm"): "gpt",
    ("rope", "RMSNorm"): "llama",
    ("rope", "LayerNorm"): "gpt_neox",
}
# Each of these changes the model in a way that has no counterpart here, unless it is off.
UNSUPPORTED = (
    "num_experts",
    "num_moe_experts",
    "decoder_num_layers",
    "retro_add_retriever",
    "mtp_num_layers",
    "is_hybrid_model",
    "hybrid_override_pattern",
    "heterogeneous_layers_config_path",
    "heterogeneous_layers_config_encoded_json",
    "spec",
    "multi_latent_attention",
    "experimental_attention_variant",
    "linear_attention_type",
    "attention_output_gate",
    "qk_l2_norm",
    "no_rope_freq",
    "squared_relu",
    "quick_geglu",
    "glu_linear_offset",
    "activation_func_clamp_value",
    "apply_residual_connection_post_layernorm",
    "use_mup",
)


def model_in(checkpoint: MegatronCheckpoint) -> ModelConfig:
    """The checkpoint's architecture. A setting that it would leave out is refused."""
    args = checkpoint.args
    refused = [name for name in UNSUPPORTED if args.get(name)]
    if args.get("softmax_type", "vanilla") != "vanilla":
        refused.append("softmax_type")
    if refused:
        raise _unsupported(args, *refused)
    found = _sizes(args) | _block(args) | _window(args) | {"vocab_size": _vocabulary(checkpoint)}
    found["activation"] = _activation(checkpoint)
    if found["name"] != "gpt":
        found |= _rope(args)
    try:
        return keys.replace(Config(), {f"model.{key}": value for key, value in found.items()}).model
    except ValidationError as error:
        key, value, reason = first_invalid(error, depth=2)
        raise InputError(f"its args give {key}={value!r}: {reason}") from error


def framing_in(args: Args) -> dict[str, Any]:
    """The `data.*` keys for how the run's samples treated the ends of documents."""
    if not args.get("reset_attention_mask"):
        return {}
    resets = bool(args.get("reset_position_ids"))
    return {"data.isolate_documents": True, "data.reset_positions": resets}


def absent_biases(args: Args, model: ModelConfig) -> list[str]:
    """Globs over the biases that `model` has only because its LayerNorms have theirs."""
    if has_linear_biases(args) or not model.bias:
        return []
    modules = [] if args.get("add_qkv_bias") else ["query", "key", "value"]
    modules += ["out", "up", "down", *(["gate"] if model.gated else [])]
    return [f"blocks.*.{module}.bias" for module in modules]


def has_zero_centered_norms(args: Args) -> bool:
    return bool(args.get("apply_layernorm_1p") or args.get("layernorm_zero_centered_gamma"))


def has_linear_biases(args: Args) -> bool:
    return bool(args.get("add_bias_linear", True))


def _sizes(args: Args) -> Keys:
    required = {
        "layers": "num_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "max_positions": "max_position_embeddings",
    }
    if missing := [name for name in required.values() if args.get(name) is None]:
        raise InputError(f"its args lack {', '.join(missing)}")
    # Without group_query_attention, num_query_groups is saved with its default of 1, and ignored.
    groups = args.get("num_query_groups") if args.get("group_query_attention", True) else None
    return {key: args[name] for key, name in required.items()} | {
        "kv_heads": groups or args["num_attention_heads"],
        "head_size": args.get("kv_channels") or args["hidden_size"] // args["num_attention_heads"],
        "ffn_hidden": args.get("ffn_hidden_size") or 4 * args["hidden_size"],
    }


def _vocabulary(checkpoint: MegatronCheckpoint) -> int:
    """With its padding, which took part in the softmax."""
    size: int | None = checkpoint.args.get("padded_vocab_size")
    return size or checkpoint.tensors["embedding.word_embeddings.weight"].shape[0]


def _block(args: Args) -> Keys:
    positions = args.get("position_embedding_type", "learned_absolute")
    if args.get("use_rotary_position_embeddings"):  # the older name
        positions = "rope"
    norm = args.get("normalization", "LayerNorm")
    if (family := FAMILIES.get((positions, norm))) is None:
        both = {"position_embedding_type": positions, "normalization": norm}
        raise _unsupported(both, *both, joined_by=" with ")
    if args.get("qk_layernorm") and norm != "RMSNorm":
        raise _unsupported(
            {**args, "normalization": norm}, "qk_layernorm", "normalization", joined_by=" with "
        )
    # Our LayerNorm has a bias only if the linear layers do, so theirs are then frozen zeros.
    bias = has_linear_biases(args) or norm == "LayerNorm"
    return {
        "name": family,
        "gated": bool(args.get("swiglu")),
        "bias": bias,
        "qkv_bias": bool(args.get("add_qkv_bias")) and not bias,
        "qk_norm": bool(args.get("qk_layernorm")),
        "attention_scale": args.get("softmax_scale"),
        "tied": not args.get("untie_embeddings_and_output_weights"),
        "norm_eps": args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5)),
    }


def _activation(checkpoint: MegatronCheckpoint) -> str:
    """Megatron's fused GELU, which is its default, is the tanh approximation.

    Only its legacy model follows `openai_gelu`. The `args` of later versions don't say which model
    they built, but the tensors' names do.
    """
    args = checkpoint.args
    if args.get("swiglu"):
        return "silu"
    is_core = any(".mlp.linear_fc1." in name for name in checkpoint.tensors)
    fused = args.get("bias_gelu_fusion") or args.get("use_te_activation_func")
    return "gelu_tanh" if fused or (args.get("openai_gelu") and not is_core) else "gelu"


def _rope(args: Args) -> Keys:
    found = {
        "rope.theta": args.get("rotary_base", args.get("rope_theta", 10000)),
        "rope.fraction": args.get("rotary_percent", 1.0),
    }
    linear = args.get("rotary_seq_len_interpolation_factor") or 1
    if args.get("use_rope_scaling"):
        if linear != 1:
            names = "use_rope_scaling", "rotary_seq_len_interpolation_factor"
            raise _unsupported(args, *names, joined_by=" with ")
        return found | {"rope.factor": args.get("rope_scaling_factor", 8.0)}
    return found if linear == 1 else found | {"rope.scaling": "linear", "rope.factor": linear}


def _window(args: Args) -> Keys:
    """Megatron's window counts the tokens before the query and after it."""
    if not (size := args.get("window_size")) or size[0] < 0:
        return {}
    if size[1] != 0:
        raise _unsupported(args, "window_size")
    skip = args.get("window_attn_skip_freq") or [1]
    windowed = [1] * (skip - 1) + [0] if isinstance(skip, int) else skip
    pattern = "".join("S" if has_window else "F" for has_window in windowed)
    return {"window": size[0] + 1, "window_pattern": pattern}


def _unsupported(args: Args, *names: str, joined_by: str = ", ") -> InputError:
    settings = joined_by.join(f"{name}={args[name]}" for name in names)
    return InputError(f"it was trained with {settings}, which Lockstep can't load")
