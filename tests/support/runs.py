"""The overrides of small runs that tests in several folders train."""

MOE = (
    "model=qwen3",
    "model.layers=3",
    "model.kv_heads=1",
    "model.ffn_hidden=24",
    "model.moe.experts=4",
    "model.moe.ffn_hidden=10",
    "model.moe.shared_experts=2",
    "model.moe.dense_layers=1",
    "model.moe.balance=bias",
    "model.moe.bias_rate=0.01",
)

# No width here is a multiple of a vector, and the learning rate amplifies any difference.
AWKWARD = (
    *("train.exact=true", "model.layers=2", "model.hidden=36", "model.head_size=10"),
    *("model.ffn_hidden=50", "data.seq_len=13", "optim.lr=3e-2", "model.dropout=0.1"),
    *("ema.decay=0.9", "train.steps=3", "train.global_batch=6"),
)


GPU_RUN = (
    "train.steps=4",
    "eval.every=2",
    "train.micro_batch=2",
    "model.layers=2",
    "model.dropout=0.1",
)
# In half precision, two units in the last place: autocast and the CPU round at other points.
GPU_TOLERANCE = {"fp32": 1e-4, "bf16": 2**-6, "fp16": 2**-9}
