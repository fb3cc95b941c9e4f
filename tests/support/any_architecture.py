"""A tiny random model of any causal type in `transformers`, and training it in plain PyTorch."""

import json
import re

import numpy as np
import torch
import torch.nn.functional as F
import transformers

VOCABULARY, LENGTH, BATCH, STEPS, LR = 300, 24, 4, 2, 0.1
LAYERS = 4
# Each pattern of a config's field, and the size that it gets if it has one by default.
SIZES = {
    r"(src_|tgt_|decoder_)?vocab_size(_per_layer_input)?|unpadded_vocab_size": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb(edding)?_(dim|size)|embed_dim|word_embed_proj_dim": 64,
    r"attention_hidden_size|lru_width|(in|out)put_embedding_size": 64,
    r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers|num_blocks": LAYERS,
    r"(swa_)?num_(attention_)?heads|n_heads?|(en|de)coder_attention_heads": 4,
    r"(swa_)?num_(global_)?(key_value|kv)_heads|num_query_groups|kv_n_heads": 2,
    r"(global_|swa_|v_|swa_v_|attention_|index_)?head_dim": 16,
    r"head_size|kv_channels|d_head|dim_head": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|laurel_rank|adapter_rank": 16,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|d_inner|n_inner|dff|dim_ff": 48,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_(tok|token)|moe_(top_?)?k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|mamba_n_groups|o_groups": 1,
    r"zero_expert_num|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_position_embeddings|n_positions|max_(target|source)_positions|max_seq_len": 64,
    r"sliding_window|window_size|attention_chunk_size|attention_window_size": 7,
    r"linear_(key|value)_head_dim|linear_head_dim|(mamba_d_|ssm_)?state(_size)?": 8,
    r"linear_num_(key_|value_)?heads|index_n_heads": 4,
    r"mamba_(n_|num_)heads|n_mamba_heads": 8,
    r"mamba_(d_head|head_dim|headdim)": 16,
    r"mamba_d_ssm": 128,
    r"(mamba_)?chunk_size": 8,
}
TOKEN_IDS = re.compile(r".*token_(id|index)s?|(pad|bos|eos|unk|mask)_index")
# What is random, and the balancing loss, which only the built-in families add unasked.
TURNED_OFF = re.compile(r".*(dropout|pdrop|layerdrop|jitter_noise|jitter_eps|aux_loss_coef).*")
# What those rules can't know, by `model_type`.
ROPE = {"rope_type": "default", "rope_theta": 1e4}
OWN = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 0, "n_recurrent_layers": 2, "n_output_layers": 2},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2, 3], "index_num_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "n_mamba_heads": 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]}
    | {"attention_hidden_size": 128, "attention_head_dim": 32, "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **fields):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(json.loads(kind().to_json_string(use_diff=False))) | fields)


def _shrunk(fields):
    layers = next((fields[n] for n in ("num_hidden_layers", "num_layers") if fields.get(n)), None)
    tiny = {}
    for name, value in fields.items():
        size = next((size for names, size in SIZES.items() if re.fullmatch(names, name)), None)
        if isinstance(value, dict):
            tiny[name] = float(value["__float__"]) if "__float__" in value else _shrunk(value)
        elif isinstance(value, list) and len(value) == layers and size is None:
            kinds = list(dict.fromkeys(map(json.dumps, value)))  # one of each kind of layer
            tiny[name] = [json.loads(kind) for kind in (kinds * LAYERS)[:LAYERS]]
        elif isinstance(value, list) and size:
            tiny[name] = [size] * LAYERS
        elif isinstance(value, list):
            tiny[name] = [*_shrunk({str(index): x for index, x in enumerate(value)}).values()]
        elif isinstance(value, bool):
            tiny[name] = value or name in ("is_decoder", "causal")
        elif isinstance(value, int | float) and TURNED_OFF.fullmatch(name):
            tiny[name] = type(value)(0)
        elif isinstance(value, int) and TOKEN_IDS.fullmatch(name):
            tiny[name] = value if value < VOCABULARY else VOCABULARY - 1 - value % 8
        else:
            tiny[name] = size if isinstance(value, int) and size is not None else value
    if "kv_lora_rank" in tiny and "num_key_value_heads" in tiny:  # latent attention has no groups
        tiny["num_key_value_heads"] = tiny["num_attention_heads"]
        tiny |= {"head_dim": tiny["qk_rope_head_dim"]} if "head_dim" in tiny else {}
    if tiny.get("per_layer_config"):  # Gemma 4's global layers have wider heads
        tiny["global_head_dim"] = 32
    for derived in ("qk_head_dim", "model_type", "transformers_version", "per_layer_config"):
        tiny.pop(derived, None)
    if model_type := fields.get("model_type"):
        tiny |= OWN.get(model_type, {}) | {"model_type": model_type}
    return tiny


def save_tiny_model(model_type, folder, **fields):
    """Its weights are large and none is a constant, so that every part of it shows."""
    config = tiny_config(model_type, **fields)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 20_000_000:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder)
    return folder


def load(folder):
    """`from_pretrained` thaws what a class builds frozen, such as Pegasus's sinusoids."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.device("meta"):
        built = type(model)(model.config)
    for name, parameter in built.named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    return model


def samples(packed):
    generator = np.random.default_rng(0)
    for index in range(STEPS * BATCH):
        tokens, labels = generator.integers(8, 256, size=(2, LENGTH))
        labels[generator.random(LENGTH) < 0.2] = -100
        sample = {"tokens": tokens, "labels": labels}
        ends = [5 + index, 15 + index % 3]
        documents = np.searchsorted(ends, np.arange(LENGTH), side="right")
        positions = np.arange(LENGTH) - np.array([0, *ends])[documents]
        yield sample | ({"documents": documents, "positions": positions} if packed else {})


def packed_samples(config, tokenizer, counts):
    return list(samples(packed=True)), None, None


def whole_samples(config, tokenizer, counts):
    return list(samples(packed=False)), None, None


def overrides(folder, packed=True):
    """For a run of Lockstep's that does what `train_plainly` does."""
    return [
        f"model.pretrained={folder}",
        f"data.provider={__name__}:{'packed' if packed else 'whole'}_samples",
        f"data.isolate_documents={str(packed).lower()}",
        *("data.tokenizer=byte", f"data.seq_len={LENGTH}", "device=cpu", "wandb.mode=disabled"),
        *(f"train.steps={STEPS}", f"train.global_batch={BATCH}", "clip.max_norm=null"),
        *("optim.name=sgd", f"optim.lr={LR}", "optim.momentum=0", "optim.weight_decay=0"),
        *("schedule.name=constant", "schedule.warmup_steps=0"),
    ]


def train_plainly(model, packed=True):
    """SGD with each document on its own. Returns each step's loss and gradient norm."""
    optimizer, steps = torch.optim.SGD(model.train().parameters(), lr=LR), []
    all_samples = list(samples(packed))
    for step in range(STEPS):
        batch = all_samples[step * BATCH :][:BATCH]
        count, total = sum((sample["labels"] != -100).sum() for sample in batch), 0.0
        optimizer.zero_grad()
        for sample in batch:
            documents = sample.get("documents", np.zeros(LENGTH))
            for own in (documents == document for document in np.unique(documents)):
                tokens, labels = (torch.tensor(sample[name][own]) for name in ("tokens", "labels"))
                logits = model(input_ids=tokens[None], use_cache=False).logits[0]
                loss = F.cross_entropy(logits, labels, reduction="sum") / count
                loss.backward()
                total += loss.item()
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in model.parameters() if p.grad is not None]
        )
        optimizer.step()
        steps.append((total, norm.item()))
    return steps


def greedy(model, prompt, count, ids=257):
    """The likeliest continuation among the first `ids`, without a cache."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            logits = model.eval()(input_ids=torch.tensor([tokens]), use_cache=False).logits
            tokens.append(int(logits[0, -1, :ids].argmax()))
    return tokens[len(prompt) :]


def largest_difference(rows, exported, folder, packed=True):
    """Between a run and plain training, in their metrics and final weights. Relative above 1."""
    model = load(folder)
    differences = [
        abs(row[name] - value) / max(1, value)
        for row, step in zip(rows, train_plainly(model, packed), strict=True)
        for name, value in zip(("train/loss", "train/grad_norm"), step, strict=True)
    ]
    ours = dict(load(exported).named_parameters())
    for name, parameter in model.named_parameters():
        own = name if name in ours else name.replace("language_model.", "")  # Gemma 3's text part
        if own in ours or parameter.grad is not None:
            differences.append((ours[own] - parameter).abs().max().item())
    return float(np.max(differences))
