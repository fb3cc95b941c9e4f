"""CUDA's fused kernels that a CPU build lacks. They save for backward what CUDA's do."""

import contextlib
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.cuda.emulator.aliases import on_device, on_host

LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    LIBRARY.impl("scaled_dot_product_attention", attention, "AutogradCUDA")
    LIBRARY.impl("scaled_dot_product_attention", attention, "CUDA")
    LIBRARY.impl("_fused_rms_norm", rms_norm, "CUDA")
    LIBRARY.impl("_fused_rms_norm_backward", rms_norm_backward, "CUDA")
    LIBRARY.impl("_flash_attention_forward", varlen_attention, "CUDA")
    LIBRARY.impl("_flash_attention_backward", varlen_attention_backward, "CUDA")
    LIBRARY.impl("_grouped_mm", grouped_mm, "CUDA")
    LIBRARY.impl("mm.dtype", mm, "CUDA")
    LIBRARY.impl("mm.dtype_out", mm, "CUDA")
    LIBRARY.impl("addmm.dtype", addmm, "CUDA")
    LIBRARY.impl("addmm.dtype_out", addmm, "CUDA")


def why_not_fused(query, key, value, mask, enable_gqa):
    """Why neither flash nor memory-efficient attention would take the call, or None.

    The rules are those of PyTorch's sdp_utils.cpp on an A100 or later. cuDNN's kernel is left out,
    as what it takes depends on its version.
    """
    half, head_size = query.dtype != torch.float32, query.size(-1)
    if query.dtype == torch.float64 or any(x.dim() != 4 for x in (query, key, value)):
        return "the inputs must have four dimensions, and be fp32 or half precision"
    if any(x is not None and x.stride(-1) != 1 for x in (query, key, value, mask)):
        return "the last dimension of the inputs and of the mask must have stride 1"
    if not query.size(2) or not key.size(2):
        return "a sequence is empty"
    grouped = query.size(1) != key.size(1)
    if half and mask is None and head_size <= 256 and (enable_gqa or not grouped):
        return None  # flash attention
    if grouped:
        return "only flash attention takes grouped queries, and it takes neither fp32 nor a mask"
    if head_size % (8 if half else 4):
        return f"memory-efficient attention can't take heads of {head_size} features"
    return None


def attention(
    query, key, value, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    if mask is not None and mask.dtype == torch.bool:  # PyTorch does this before any kernel
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    if reason := why_not_fused(query, key, value, mask, enable_gqa):
        raise RuntimeError(f"CUDA would send this attention to the math kernel: {reason}")
    tensors = [x for x in (query, key, value, mask) if x is not None]
    if len({(x.device, x.dtype) for x in tensors}) > 1:
        raise RuntimeError("attention's inputs and mask must have one device and one dtype")
    return fused_attention(query, key, value, mask, dropout_p, is_causal, scale)[0]


def _attend(inputs, dropout_p, is_causal, scale, seed):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        return F.scaled_dot_product_attention(
            *inputs, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=True
        )


@contextlib.contextmanager
def _with_autograd():
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "ADInplaceOrView"):  # an operator runs below autograd
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved),
        torch.enable_grad(),
    ):
        yield


def _in_fp32_on_host(tensors):
    return [on_host(x).detach().float() for x in tensors if x is not None]


@torch.library.custom_op("emulator::attention", mutates_args=())
def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The output, and in place of each query's log-sum-exp, the seed of the dropout mask."""
    seed = float(torch.randint(1 << 24, ())) if dropout_p else 0.0
    output = _attend(_in_fp32_on_host([query, key, value, mask]), dropout_p, is_causal, scale, seed)
    return on_device(output, query), query.new_full(query.shape[:-1], seed, dtype=torch.float32)


@fused_attention.register_fake
def _(query, *_):
    return torch.empty_like(query), query.new_empty(query.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("emulator::attention_backward", mutates_args=())
def fused_attention_backward(
    grad: Tensor,
    output: Tensor,
    seed: Tensor,
    inputs: list[Tensor],
    wanted: int,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> list[Tensor]:
    """The gradients of the first `wanted` of the query, the key, the value and the mask."""
    leaves = _in_fp32_on_host(inputs)
    with _with_autograd():
        learning = [x.requires_grad_() for x in leaves[:wanted]]
        again = _attend(leaves, dropout_p, is_causal, scale, on_host(seed).max())
        grads = torch.autograd.grad(again, learning, on_host(grad).float())
    return list(map(on_device, grads, inputs))


@fused_attention_backward.register_fake
def _(grad, output, seed, inputs, wanted, *_):
    return [torch.empty_like(x) for x in inputs[:wanted]]


def _save(ctx, inputs, output):
    ctx.save_for_backward(*output, *(x for x in inputs[:4] if x is not None))
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[4:]


def _backward(ctx, grad, _):
    output, seed, *inputs = ctx.saved_tensors
    wanted = 4 if ctx.needs_input_grad[3] else 3
    grads = fused_attention_backward(grad, output, seed, inputs, wanted, *ctx.options)
    return *grads, *[None] * (7 - wanted)


fused_attention.register_autograd(_backward, setup_context=_save)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _varlen_spans(query, key, value, cu_q, cu_k, max_q, max_k):
    """Each sequence's queries and keys, after the checks of flash attention's `mha_varlen_fwd`."""
    inputs = query, key, value
    _require(len({x.device for x in (*inputs, cu_q, cu_k)}) == 1, "flash: tensors on two devices")
    _require({x.dtype for x in inputs} in ({torch.float16}, {torch.bfloat16}), "flash: not half")
    _require(all(x.dim() == 3 and x.stride(2) == 1 for x in inputs), "flash: bad shape or stride")
    _require(query.size(2) % 8 == 0 and query.size(2) <= 256, "flash: bad head size")
    _require(query.size(1) % key.size(1) == 0, "flash: key heads must divide query heads")
    spans = []
    for offsets, longest, x in ((cu_q, max_q, query), (cu_k, max_k, key)):
        _require(offsets.dtype == torch.int32, "flash: cu_seqlens must be int32")
        offsets = on_host(offsets)
        _require(offsets[0] == 0 and offsets[-1] == len(x), "flash: rows outside every sequence")
        _require(offsets.diff().max() <= longest, "flash: a sequence is longer than max_seqlen")
        spans.append([slice(*pair) for pair in itertools.pairwise(offsets.tolist())])
    return list(zip(*spans, strict=True))


def _flash_mask(queries, keys, is_causal, window_size_left=None, window_size_right=None):
    """Flash attention aligns the last query with the last key. A negative size is no limit."""
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    right = 0 if is_causal else window_size_right
    left, right = (torch.inf if n is None or n < 0 else n for n in (window_size_left, right))
    return (-left <= ahead) & (ahead <= right)


def _attend_in_spans(inputs, spans, dropout_p, is_causal, seed, scale=None, **window):
    query, key, value = (x.transpose(0, 1)[None] for x in inputs)
    outputs = []
    for i, (q, k) in enumerate(spans):
        if q.stop > q.start:  # a sequence without queries gives its keys no gradient
            mask = _flash_mask(q.stop - q.start, k.stop - k.start, is_causal, **window)
            span = query[:, :, q], key[:, :, k], value[:, :, k], mask
            outputs.append(_attend(span, dropout_p, False, scale, seed + i))
    return torch.cat(outputs, 2)[0].transpose(0, 1)


def varlen_attention(query, key, value, cu_q, cu_k, max_q, max_k, p, causal, debug, **options):
    if (used := options.pop("seqused_k", None)) is None:
        spans = _varlen_spans(query, key, value, cu_q, cu_k, max_q, max_k)
    else:  # each sequence uses only its first keys
        _require(used.dtype == torch.int32 and used.device == key.device, "flash: bad seqused_k")
        _require(on_host(used).max() <= max_k, "flash: a sequence is longer than max_seqlen")
        whole = _varlen_spans(query, key, value, cu_q, cu_k, max_q, len(key))
        pairs = zip(whole, on_host(used).tolist(), strict=True)
        spans = [(q, slice(k.start, k.start + count)) for (q, k), count in pairs]
    seed = int(torch.randint(1 << 24, ())) if p else 0
    output = _attend_in_spans(
        _in_fp32_on_host([query, key, value]), spans, p, causal, seed, **options
    )
    lse = query.new_zeros(query.size(1), query.size(0), dtype=torch.float32)
    rng_state = query.new_full((2,), seed, dtype=torch.uint64)
    return on_device(output, query), lse, rng_state, rng_state.new_empty(()), query.new_empty(0)


def varlen_attention_backward(grad, query, key, value, output, lse, *arguments, **options):
    *lengths, p, causal, rng_state, _ = arguments
    inputs = query, key, value
    spans, leaves = _varlen_spans(*inputs, *lengths), _in_fp32_on_host(inputs)
    _require(lse.shape == (query.size(1), query.size(0)), "flash: the log-sum-exp's shape is wrong")
    with _with_autograd():
        leaves = [x.requires_grad_() for x in leaves]
        seed = on_host(rng_state).tolist()[0]
        again = _attend_in_spans(leaves, spans, p, causal, seed, **options)
        grads = torch.autograd.grad(again, leaves, on_host(grad).float())
    return tuple(map(on_device, grads, inputs))


def grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """[rows, k] × [groups, k, n], or [m, rows] × [rows, n], as on an H100.

    Only bf16 has a kernel. For other dtypes PyTorch reads the offsets on the host and loops.
    """
    _require(len({x.device for x in (a, b, offs)}) == 1, "grouped_mm: tensors on two devices")
    _require(a.dtype == b.dtype == (out_dtype or a.dtype), "grouped_mm: the dtypes must match")
    _require(bias is None and offs.dtype == torch.int32, "grouped_mm: a bias, or offs not int32")
    _require(len(offs) < 1024, "grouped_mm: can't process more than 1024 groups")
    for x in (a, b):
        inner, outer = sorted(x.stride()[-2:])
        aligned = inner == 1 and outer * x.itemsize % 16 == 0 and x.data_ptr() % 16 == 0
        _require(aligned, "grouped_mm: strides should be multiple of 16 bytes")
    ends = (on_host(offs) if a.dtype == torch.bfloat16 else offs.cpu()).tolist()
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    left, right = _in_fp32_on_host([a, b])
    if b.dim() == 3:
        result = torch.full((len(a), b.size(2)), torch.nan)  # rows after the last group aren't set
        for span, matrix in zip(spans, right, strict=True):
            result[span] = left[span] @ matrix
    else:
        if 1 in (a.stride(1), b.stride(0)):  # then a group's address depends on the sizes before it
            _require(not any(end % 8 for end in ends[:-1]), "grouped_mm: a group is misaligned")
        result = torch.stack([left[:, span] @ right[span] for span in spans])
        result[[span.start == span.stop for span in spans]] = torch.nan  # as a B200 may leave them
    return result.to(a.dtype).to(a.device, non_blocking=True)


def rms_norm(x, shape, weight, eps):
    """Over the last dimension. Returns the output and the reciprocal of the root mean square."""
    _require(weight is None or weight.dtype == x.dtype, "rms_norm: the dtypes must match")
    host = on_host(x).float()
    scale = (host.square().mean(-1, keepdim=True) + (eps or torch.finfo().eps)).rsqrt()
    output = host * scale if weight is None else host * scale * on_host(weight)
    return on_device(output, x), scale.to(x.device, non_blocking=True)


def rms_norm_backward(grad, x, shape, scale, weight, wanted):
    grad, scale = on_host(grad).float(), on_host(scale)
    normed = on_host(x) * scale
    weighted = grad if weight is None else grad * on_host(weight)
    grad_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    grad_weight = (grad * normed).reshape(-1, x.size(-1)).sum(0)
    return on_device(grad_x, x), on_device(grad_weight, weight) if wanted[1] else None


def mm(a, b, out_dtype, *, out=None):
    """cuBLAS multiplies half precision into an fp32 output, without rounding in between."""
    zero = a.new_zeros((), dtype=out_dtype)
    return addmm(zero, a, b, out_dtype, out=out)


def addmm(total, a, b, out_dtype, *, beta=1, alpha=1, out=None):
    if len({x.device for x in (total, a, b, out) if x is not None}) > 1:
        raise RuntimeError("addmm: Expected all tensors to be on the same device")
    if a.dtype != b.dtype or out_dtype not in (a.dtype, torch.float32):
        raise RuntimeError("the matrices must have one dtype, and out_dtype must be it or fp32")
    if total.dtype not in (out_dtype, a.dtype) or (out is not None and out.dtype != out_dtype):
        raise RuntimeError("self must have out_dtype or the matrices' dtype, and out out_dtype")
    result = torch.addmm(*_in_fp32_on_host([total, a, b]), beta=beta, alpha=alpha)
    if out is None:
        return result.to(a.device, out_dtype, non_blocking=True)
    return out.copy_(result.to(out_dtype), non_blocking=True)
