"""Counting the bytes that a training step moves, by running it on the meta device."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import ExternKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V
from torch._library.custom_ops import OPDEFS
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from runner.assembly import get_model
from runner.config import batches
from runner.config.schema import Config
from runner.distributed.groups import Group, RankGroups
from runner.distributed.mesh import Mesh
from runner.nn.batch import Batch
from runner.pipeline.model import Model
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline
from runner.tools.plan.tracing import CountingGroup

aten = torch.ops.aten
MATMULS = (aten.mm, aten.addmm)
ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided)
ROW_OPERATORS = (aten.embedding, aten.index_add_, aten.index_put_)  # they touch only some rows
OVERWRITING = (aten.copy_, aten.zero_, aten.fill_)  # they don't read their first argument


class CountingMesh(Mesh):
    """Rank 0 of a layout, on the meta device, with groups that count what it would send."""

    def __init__(self, config: Config) -> None:
        self.counters: list[CountingGroup] = []
        super().__init__(config.parallel, device="meta")

    def _new_group(self, name: str, groups: RankGroups, nccl: bool) -> Group:
        group = super()._new_group(name, groups, nccl)
        self.counters.append(CountingGroup(group.rank, group.size))
        return replace(group, handle=self.counters[-1])

    @property
    def sent(self) -> float:
        return sum(counter.sent for counter in self.counters)


class Traffic(TorchDispatchMode):
    """Bytes read and written, of `weights` and their gradients and of `activations`.

    Attention and the operands of matmuls are left out, but not the fp32 gradient that a matmul
    adds to. A compiled graph counts as the kernels that Inductor fuses it into for a GPU.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.bytes, self.block_graphs, self._in_graph = Counter[str](), 0, False
        buckets = model.data_parallel.buckets
        flat = [t for bucket in buckets for t in vars(bucket).values() if isinstance(t, Tensor)]
        self._storages = {tensor.untyped_storage() for tensor in flat}
        self._shapes = {torch.Size(shard.placement.shape) for shard in model.shards}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "lockstep":  # run its body, where the meta device would skip it
            with self._inside_graph(False), self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs)
        with self:  # inside an operator's body, `matmul` and `reshape` arrive undecomposed
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if not self._in_graph:
            for tensor in _touched(func, args, kwargs, result):
                is_weight = tensor.untyped_storage() in self._storages
                kind = "weights" if is_weight or tensor.shape in self._shapes else "activations"
                self.bytes[kind] += tensor.nbytes
        return result

    def backend(self, graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Any:
        """For `torch.compile`. It cuts forward from backward as Inductor does."""
        self.block_graphs += "labels" not in graph.code  # the others are the loss's
        return aot_autograd(
            fw_compiler=self._counted,
            decompositions=select_decomp_table(),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(graph, inputs)

    def _counted(self, graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
        with _disable_current_modes():
            fused = fused_bytes(graph, inputs)

        def run(*arguments: Tensor) -> Any:
            self.bytes["activations"] += fused
            with self._inside_graph(True):
                return graph(*arguments)

        return make_boxed_func(run)

    @contextlib.contextmanager
    def _inside_graph(self, inside: bool) -> Iterator[None]:
        before, self._in_graph = self._in_graph, inside
        yield
        self._in_graph = before


def _touched(func: Any, args: Any, kwargs: Any, result: Any) -> list[Tensor]:
    """The tensors that an operator reads or writes in full. One that it updates is there twice."""
    operator = func.overloadpacket
    if func.is_view or operator in (*ALLOCATIONS, aten._unsafe_view) or "attention" in str(func):
        return []
    if operator in (*MATMULS, aten.addmm_):
        return [result, result] if result is args[0] else []
    if operator in ROW_OPERATORS:
        rows = result if operator is aten.embedding else args[-1 if len(args) < 4 else 3]
        return [rows] * (2 if operator is aten.embedding else 3)
    read = args[1:] if operator in OVERWRITING else args
    return [x for x in tree_leaves((read, kwargs, result)) if isinstance(x, Tensor)]


def fused_bytes(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> int:
    """What the element-wise and reduction kernels of `graph` move, by Inductor's scheduler.

    Inductor doesn't lower meta tensors, so they become fake CPU tensors, under Triton's rules.
    """
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph.graph, {}))
    for node in copy.nodes:
        node.args, node.kwargs = tree_map(
            lambda x: torch.device("cpu") if isinstance(x, torch.device) else x,
            (node.args, dict(node.kwargs)),
        )
        node.meta = {}
    module, fake = fx.GraphModule(graph, copy), detect_fake_mode(inputs)
    with fake, torch.no_grad():
        fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in inputs]
        FakeTensorProp(module, fake).propagate_dont_convert_inputs(*fakes)
    with inductor_config.patch(cpu_backend="triton"), V.set_fake_mode(fake), DebugContext():
        lowering = _Lowering(module, fakes)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*fakes)
            lowering.init_wrapper_code()
            lowering.scheduler = Scheduler(lowering.operations)
            nodes = lowering.scheduler.nodes
            kernels = [n for n in nodes if not isinstance(n, ExternKernelSchedulerNode)]
            return sum(kernel.get_read_write_buffers_sizes() for kernel in kernels)


class _Lowering(GraphLowering):
    """A `cat` that reorders one tensor's parts, as in RoPE, is fused on a GPU but not on a CPU."""

    def run_node(self, node: fx.Node) -> object:
        is_cat = node.target is aten.cat.default
        reorders = is_cat and len({part.args[:1] for part in node.args[0]}) == 1
        with inductor_config.patch(force_pointwise_cat=reorders):
            return super().run_node(node)


class _FlashAttention(TorchFunctionMode):
    """On the meta device PyTorch would choose the math kernel."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            return aten._scaled_dot_product_flash_attention_for_cpu(*args[:3], 0.0, True)[0]
        return func(*args, **kwargs or {})


def count_step(config: Config) -> tuple[Model, Traffic, float]:
    """Rank 0's model, its memory traffic in a step but for the optimizer's, and what it sends."""
    mesh, size = CountingMesh(config), batches.micro_batch(config)
    model = get_model(config, mesh)
    if config.train.compile:
        torch.compiler.reset()
        model.compile_blocks()
    tokens = torch.empty(size, config.data.seq_len, dtype=torch.long, device="meta")
    batch = Batch({"tokens": tokens, "labels": tokens.clone()})
    traffic = Traffic(model)
    with (
        torch.compiler.set_stance(force_backend=traffic.backend),
        torch._dynamo.config.patch(automatic_dynamic_shapes=False),
        _FlashAttention(),
        traffic,
    ):
        model.data_parallel.zero_gradients()
        Pipeline(model).run(
            [batch] * (config.train.global_batch // mesh.dp.size // size), Objective(), 1.0
        )
        model.finish_gradients()
        model.data_parallel.refresh_weights(frozen_too=False)
    return model, traffic, mesh.sent
