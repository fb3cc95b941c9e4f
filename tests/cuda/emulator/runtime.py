"""The part of `torch.cuda` that Lockstep and PyTorch's own DDP and FSDP use."""

import contextlib
import ctypes
import functools
import os
import time
from typing import NamedTuple

import torch

from tests.cuda.emulator import DEVICES


class Event:
    def __init__(self, *_, **__):
        self.time = 0.0

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return (later.time - self.time) * 1000

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    synchronize = wait


class Stream(contextlib.nullcontext):
    def __init__(self, *_, **__):
        super().__init__(self)

    def record_event(self, event=None):
        return event or Event()

    def is_capturing(self):
        return False

    def wait_event(self, event=None):
        pass

    wait_stream = synchronize = wait_event


class Properties(NamedTuple):
    """Like the real properties, a named tuple is a constant to `torch.compile`."""

    name: str
    uuid: str
    major: int
    minor: int
    total_memory: int
    # An H100's. By these `transformers` chooses a kernel for its experts.
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120


def visible_devices():
    """As with real GPUs, `CUDA_VISIBLE_DEVICES` picks some of them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(DEVICES))))
    return [number for number in listed.split(",") if number]


def install(library):
    for function in (library.emulator_allocated_bytes, library.emulator_peak_bytes):
        function.restype = ctypes.c_int64

    def index_of(device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return library.emulator_device() if index is None else index

    def set_device(device):
        if index_of(device) >= len(visible_devices()):
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        library.emulator_set_device(index_of(device))

    def exchange_device(index):
        before = library.emulator_device()
        if index >= 0:
            set_device(index)
        return before

    def properties(device=None):
        uuid = f"emulated-{visible_devices()[index_of(device)]}"
        return Properties("Emulated H100", uuid, major=9, minor=0, total_memory=80 << 30)

    vars(torch.cuda).update(
        is_available=lambda: bool(visible_devices()),
        device_count=lambda: len(visible_devices()),
        is_initialized=lambda: True,
        _lazy_init=lambda: None,
        current_device=lambda: library.emulator_device(),
        set_device=set_device,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),
        get_device_properties=properties,
        is_bf16_supported=lambda *_, **__: True,
        memory_allocated=lambda *_: library.emulator_allocated_bytes(),
        max_memory_allocated=lambda *_: library.emulator_peak_bytes(),
        reset_peak_memory_stats=lambda *_: library.emulator_reset_peak(),
        empty_cache=lambda: None,
        set_sync_debug_mode=lambda mode: library.emulator_warn_on_sync(mode == "warn"),
        default_generators=(torch.default_generator,) * DEVICES,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        Event=Event,
        Stream=Stream,
        current_stream=lambda *_: Stream(),
        stream=lambda stream: stream,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda *_: None,
    )
    torch.accelerator.current_stream = lambda *_: Stream()
    torch.accelerator.is_available = lambda: False  # or Dynamo would trace these streams
    torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    _draw_from_cpu_generators()
    _resize_device_storages(library)
    # Inductor would need Triton. This backend cuts forward from backward as Inductor does, so the
    # same tensors are saved, but it fuses nothing.
    torch.compile = functools.partial(torch.compile, backend="aot_eager_decomp_partition")


def _draw_from_cpu_generators():
    real = torch.Generator

    class AlwaysOnTheCpu(type(real)):
        def __call__(cls, *_, **__):
            return real()

        def __instancecheck__(cls, instance):
            return isinstance(instance, real)

    torch.Generator = AlwaysOnTheCpu("Generator", (real,), {})


def _resize_device_storages(library):
    """FSDP frees gathered weights this way."""
    resize_on_host = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        library.emulator_resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
        return storage

    torch.UntypedStorage.resize_ = resize_
