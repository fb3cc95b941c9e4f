"""Small random models that `transformers` builds and saves."""

import copy

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from runner.tokenizers.tokenizer import byte_tokenizer

VOCABULARY = 361
DECODER = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 256}
LLAMA = DECODER | {
    "hidden_size": 32,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 32,
}
GPT2 = DECODER | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
T5 = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "d_kv": 6,
    "d_ff": 40,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 4,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "decoder_start_token_id": 0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
# transformers gives the embedding of a pad token no gradient.
DEEPER = LLAMA | {"num_hidden_layers": 3, "pad_token_id": None}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5}
QWEN3_5 = LLAMA | {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [1, 1, 0]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 5,
    # Where a first token's query and key are nearly orthogonal, the gated norm magnifies rounding.
    # With the usual epsilon, transformers' own fp32 gradients are outside the tests' tolerance.
    "rms_norm_eps": 1e-3,
}
ZERO_CENTERED = ("gemma3", "qwen3_5")  # how these models' types begin
LATER_MODELS = {
    "mistral": ("mistral", LLAMA | {"sliding_window": 5, "num_key_value_heads": 1}),
    "mixtral_windowed": ("mixtral", LLAMA | {"num_local_experts": 4, "sliding_window": 7}),
    "qwen2": ("qwen2", DEEPER | WINDOWED | {"max_window_layers": 1, "num_key_value_heads": 1}),
    "qwen3": (
        "qwen3",
        LLAMA | {"head_dim": 12, "tie_word_embeddings": True, "rope_parameters": YARN},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        DEEPER
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
        | {"mlp_only_layers": [1]},
    ),
    "olmo2": ("olmo2", LLAMA | {"pad_token_id": None}),
    "olmo2_one_key_head": ("olmo2", LLAMA | {"pad_token_id": None, "num_key_value_heads": 1}),
    "gemma3": (
        "gemma3_text",
        DEEPER
        | {"head_dim": 12, "query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}
        | {"sliding_window": 5, "sliding_window_pattern": 2, "rope_parameters": GEMMA_ROPES},
    ),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "gpt_neox": (
        "gpt_neox",
        {name: value for name, value in LLAMA.items() if name != "num_key_value_heads"}
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "rope_theta": 20.0}},
    ),
}
MODELS = {
    "gpt2": ("gpt2", GPT2),
    "gpt2_untied": ("gpt2", GPT2 | {"tie_word_embeddings": False, "activation_function": "relu"}),
    "llama": ("llama", LLAMA | {"tie_word_embeddings": True, "head_dim": 12}),
    "llama_3": ("llama", LLAMA | {"rope_parameters": LLAMA_3}),
    "llama_biased": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "t5": ("t5", T5),
    "flan": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    **LATER_MODELS,
}


def _auto_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def save_random(kind, folder, t5_query_scale=1.0, **saving):
    """Norms and biases are random too, so that mixing two up would show."""
    model_type, fields = MODELS[kind]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
    model = _auto_class(config).from_config(config)
    if kind == "flan":
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    return save_randomized(model, folder, t5_query_scale, **saving)


def save_randomized(model, folder, t5_query_scale=1.0, **saving):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_centered = model.config.model_type.startswith(ZERO_CENTERED) and "attn.norm" not in name
        is_scale = parameter.dim() == 1 and name.endswith("weight") and not is_centered
        parameter.data.normal_(float(is_scale), 0.2, generator=generator)
        if name.endswith("Attention.q.weight"):
            parameter.data *= t5_query_scale
        if name.endswith("A_log"):  # from heads that remember a hundred tokens to ones that don't
            parameter.data += torch.linspace(-5, 1, len(parameter))
    model.save_pretrained(folder, **saving)
    byte_tokenizer().save(folder)
    return folder


def load(source, **options):
    """In fp32 and without dropout. Every weight must be there, and none left over."""
    model, report = _auto_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert not [key for key in report["unexpected_keys"] if not key.endswith(".attn.bias")]
    return model.eval()


def saved_gradients(model, folder):
    """The gradients, by the names and in the shapes of the files. They replace the weights."""
    for parameter in model.parameters():
        parameter.data = parameter.grad.float()
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def mean_loss(model, samples):
    """Our labels are already moved by one place, which a decoder's in `transformers` are not."""
    tokens, labels = torch.tensor(samples["tokens"]), torch.tensor(samples["labels"])
    if model.config.is_encoder_decoder:
        return model(tokens, torch.tensor(samples["attention_mask"]), labels=labels).loss
    return torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())


def uneven_samples(encoder_decoder):
    generator = np.random.default_rng(0)
    tokens, labels = generator.integers(VOCABULARY, size=(2, 4, 16))
    samples = {"tokens": tokens, "sample_ids": np.arange(4)}
    if encoder_decoder:
        labels = labels[:, :14].copy()
        samples["attention_mask"] = np.arange(16) < np.array([[16], [9], [1], [12]])
    labels[np.arange(labels.shape[1]) >= np.array([[16], [5], [0], [11]])] = -100
    return samples | {"labels": labels}
