"""`python -m tests.support.megatron_oracle FOLDER`: megatron-core writes checkpoints and logits.

Four gloo ranks build each of `CASES`, with CUDA's functions replaced. megatron-core doesn't have
Megatron-LM's training script, so what that adds to a checkpoint, above all `args`, is added here.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

LENGTH, VOCABULARY = 16, 320  # the byte tokenizer's 257 ids, padded to a multiple of 32 × tp
TOKENS = np.random.default_rng(0).integers(257, size=(2, LENGTH))

DEFAULTS = {  # as Megatron-LM's command line has them, apart from the sizes
    "num_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "kv_channels": 8,
    "ffn_hidden_size": 48,
    "max_position_embeddings": LENGTH,
    "padded_vocab_size": VOCABULARY,
    "make_vocab_size_divisible_by": 32,
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "virtual_pipeline_model_parallel_size": None,
    "group_query_attention": False,
    "num_query_groups": 1,
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "use_rope_scaling": False,
    "rotary_seq_len_interpolation_factor": None,
    "normalization": "LayerNorm",
    "norm_epsilon": 1e-5,
    "add_bias_linear": True,
    "swiglu": False,
    "bias_gelu_fusion": True,
    "qk_layernorm": False,
    "untie_embeddings_and_output_weights": False,
    "use_legacy_models": False,
    "tokenizer_type": "GPT2BPETokenizer",
    "vocab_file": "gpt2-vocab.json",
}
ROTARY = {"position_embedding_type": "rope", "add_bias_linear": False, "bias_gelu_fusion": False}
LLAMA = ROTARY | {
    "normalization": "RMSNorm",
    "swiglu": True,
    "group_query_attention": True,
    "num_attention_heads": 8,
    "num_query_groups": 4,
    "untie_embeddings_and_output_weights": True,
}
CASES = {
    "gpt": {"virtual_pipeline_model_parallel_size": 2},
    "llama": LLAMA | {"rotary_base": 500000, "use_rope_scaling": True, "norm_epsilon": 1e-2},
    "options": LLAMA
    | {
        "num_layers_in_first_pipeline_stage": 1,
        "qk_layernorm": True,
        "add_qkv_bias": True,
        "rotary_interleaved": True,
        "rotary_percent": 0.75,
        "rotary_seq_len_interpolation_factor": 2,
        "window_size": (4, 0),
        "window_attn_skip_freq": 3,
        "softmax_scale": 0.5,
    },
    "layer_norm": ROTARY
    | {"tensor_model_parallel_size": 4, "pipeline_model_parallel_size": 1, "bf16": True},
}


class CpuForCuda(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def replace_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda function: function
    from megatron.core import tensor_parallel
    from megatron.core.dist_checkpointing.strategies import torch as strategy

    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext
    shard = strategy.ShardMetadata
    strategy.ShardMetadata = lambda offset, size, on: shard(offset, size, on.replace("cuda", "cpu"))


def build(args, stage):
    """This rank's model for the virtual `stage`, as Megatron-LM's `pretrain_gpt.py` builds it."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    same = {k: v for k, v in vars(args).items() if k in TransformerConfig.__dataclass_fields__}
    derived = {
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "layernorm_epsilon": args.norm_epsilon,
        "gated_linear_unit": args.swiglu,
        "activation_func": F.silu if args.swiglu else F.gelu,
        "bias_activation_fusion": args.bias_gelu_fusion,
        "bf16": False,  # only the checkpoint is
    }
    config = TransformerConfig(
        **same | derived, use_cpu_initialization=True, pipeline_dtype=torch.float32
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(qk_layernorm=args.qk_layernorm, normalization=args.normalization),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(False, stage),
        post_process=parallel_state.is_pipeline_last_stage(False, stage),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rope_scaling=args.use_rope_scaling,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        vp_stage=stage,
    )
    return model.eval()


def randomize(model, chunk):
    """Values that bf16 holds exactly. Replicas get equal ones, and so do tied weights."""
    from megatron.core import parallel_state

    for index, (name, weight) in enumerate(model.named_parameters()):
        seed = 1000 * chunk + 10 * index + 100
        if model.share_embeddings_and_output_weights and ("word_" in name or "output_" in name):
            seed = 0
        if getattr(weight, "tensor_model_parallel", False):
            seed += parallel_state.get_tensor_model_parallel_rank()
        values = 0.3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        weight.copy_((values + name.endswith("norm.weight")).bfloat16())


def logits_of(models, pp, pp_rank):
    """Run the stages in turn, and hand each one's output to every pipeline rank."""
    from megatron.core import parallel_state

    tokens, positions = torch.from_numpy(TOKENS), torch.arange(LENGTH).expand(TOKENS.shape)
    output = None
    for model in models:
        for rank in range(pp):
            if rank == pp_rank:
                model.set_input_tensor(output)
                output = model(tokens, positions, None)
            outputs = [None] * pp
            dist.all_gather_object(
                outputs, output, parallel_state.get_pipeline_model_parallel_group()
            )
            output = outputs[rank]
    return output


def save(folder, args, models):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor

    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    pp_rank = parallel_state.get_pipeline_model_parallel_rank()
    keys = ["model"] if len(models) == 1 else [f"model{i}" for i in range(len(models))]
    common = {"args": args, "checkpoint_version": 3.0, "iteration": 100}
    rng_state, moment = [np.random.get_state(), torch.get_rng_state()], torch.ones(3)

    stage = f"_{pp_rank:03d}" if args.pipeline_model_parallel_size > 1 else ""
    file = folder / f"torch/iter_0000100/mp_rank_{tp_rank:02d}{stage}/model_optim_rng.pt"
    file.parent.mkdir(parents=True)
    state = {k: m.state_dict_for_save_checkpoint() for k, m in zip(keys, models, strict=True)}
    torch.save(common | state | {"optimizer": {"exp_avg": moment}, "rng_state": rng_state}, file)

    # Only the newer of two ways to save layers, and SwiGLU's halves, gives each its own key.
    metadata = {"singleton_local_shards": args.qk_layernorm}
    state = {k: m.sharded_state_dict(metadata=metadata) for k, m in zip(keys, models, strict=True)}
    rank = dist.get_rank()
    state["optimizer"] = ShardedTensor.from_rank_offsets("optimizer.state.m", moment, (0, rank, 4))
    state["rng_state"] = ShardedObject("rng_state", rng_state, (4,), (rank,))
    (folder / "torch_dist/iter_0000100").mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(common | state, str(folder / "torch_dist/iter_0000100"))
    for name in ("torch", "torch_dist"):
        (folder / name / "latest_checkpointed_iteration.txt").write_text("100")


def write_case(folder, changes):
    from megatron.core import parallel_state
    from megatron.core.transformer.enums import AttnBackend

    args = argparse.Namespace(**DEFAULTS | changes)
    args.attention_backend, args.params_dtype = AttnBackend.auto, torch.float32
    pp, virtual = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size, pp, virtual, create_gloo_process_groups=False
    )
    pp_rank = parallel_state.get_pipeline_model_parallel_rank()
    models = [build(args, stage) for stage in (range(virtual) if virtual else [None])]
    for stage, model in enumerate(models):
        randomize(model, stage * pp + pp_rank)
    logits = logits_of(models, pp, pp_rank)
    save(folder, args, [model.bfloat16() if changes.get("bf16") else model for model in models])
    if dist.get_rank() == 0:
        np.save(folder / "logits.npy", logits.numpy())
    parallel_state.destroy_model_parallel()


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    with CpuForCuda(), torch.no_grad():
        for name, changes in CASES.items():
            write_case(folder / name, changes)
    dist.barrier()


if __name__ == "__main__":
    replace_cuda()
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401  (once, for all ranks)

    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), 4, start_method="fork")
