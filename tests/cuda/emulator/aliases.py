"""Handing an emulated GPU's memory to CPU code."""

import ctypes

import torch


def on_host(tensor):
    """A CPU tensor over the same memory, which it keeps alive. Anything else is returned as is."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    flat = torch.frombuffer(memory, dtype=torch.uint8)
    flat = flat[: len(flat) - len(flat) % tensor.itemsize].view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def on_device(tensor, like):
    """A copy of a CPU `tensor`, laid out as `like` is, without counting as a host sync."""
    return torch.empty_like(like).copy_(tensor, non_blocking=True)
