"""Scaled dot-product attention, in a form that one of CUDA's fused kernels accepts.

For any other form PyTorch silently uses its math kernel, which stores all sequence × sequence
scores. Flash attention takes grouped queries, but only in half precision and without a mask.
Memory-efficient attention takes fp32 and masks, but needs a key head for each query head.

cuDNN's kernel is the fastest, but gets only attention without a mask or dropout. With a mask it has
given NaN gradients at lengths of 64 modulo 128 (pytorch #196678), and some of its versions round
the dropout rate to sixteenths (pytorch #174245).
"""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

HEAD_ALIGNMENT_BYTES = 16  # of memory-efficient attention


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    *,
    causal: bool,
    scale: float,
) -> Tensor:
    """The inputs are [batch, heads, sequence, head]. Keys and values may have fewer heads."""
    avoids_cudnn = query.is_cuda and (mask is not None or dropout > 0)

    def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gqa: bool = False) -> Tensor:
        with without_cudnn() if avoids_cudnn else contextlib.nullcontext():
            return F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=causal, scale=scale, enable_gqa=gqa
            )

    groups, head_size = query.size(1) // key.size(1), value.size(-1)
    if not query.is_cuda or (mask is None and suits_flash(query)):
        return sdpa(query, key, value, mask, gqa=groups > 1)
    shape = (*query.shape[:-1], head_size)
    if groups > 1 and query.size(2) == 1 and not causal and (mask is None or mask.size(1) == 1):
        # In a decode step a group's heads can stand in as positions, so the cache isn't copied.
        query = query.reshape(query.size(0), key.size(1), groups, -1)
    elif groups > 1:
        key, value = (
            x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (key, value)
        )
    if padding := -head_size % (HEAD_ALIGNMENT_BYTES // query.element_size()):
        query, key, value = (F.pad(x, (0, padding)) for x in (query, key, value))
    if mask is not None and mask.stride(-1) != 1:
        mask = mask.clone(memory_format=torch.contiguous_format)
    mixed = sdpa(query, key, value, mask)
    return (mixed[..., :head_size] if padding else mixed).reshape(shape)


def without_cudnn() -> contextlib.AbstractContextManager[object]:
    """Also for passes whose lengths vary, as cuDNN would build a plan for each length."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def suits_flash(query: Tensor) -> bool:
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    return (
        is_half
        and query.size(-1) <= 256
        and torch.cuda.get_device_properties(query.device).major >= 8
    )


def generator_of(device: torch.device) -> torch.Generator:
    """The generator from which PyTorch's own dropout draws."""
    cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if cuda else torch.default_generator


@contextlib.contextmanager
def repeatable(seed: int, device: torch.device) -> Iterator[None]:
    """Inside, autocast is off and dropout draws from `seed`. The generator is then put back."""
    generator = generator_of(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        generator.set_state(state)


@contextlib.contextmanager
def autograd_inside_an_operator() -> Iterator[None]:
    """PyTorch turns autograd off inside an operator, and has no public way to turn it back on."""
    autograd = torch._C._parse_dispatch_key("AutogradFunctionality")
    assert autograd is not None
    with (
        torch._C._SetExcludeDispatchKeyGuard(autograd, False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        torch.enable_grad(),
    ):
        yield
