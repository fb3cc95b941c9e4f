"""What an attention operator needs to repeat its forward pass inside its backward pass."""

import contextlib
from collections.abc import Iterator

import torch

from runner.kernels.attention import generator_of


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
