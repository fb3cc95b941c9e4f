"""`diagnostics.every`: each layer's gradient, weight, update and activation norms."""

import contextlib
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from runner.distributed.collectives import own_positions
from runner.distributed.norms import own_elements, reproducible_norms
from runner.distributed.placement import Shard
from runner.nn.batch import IGNORE, Batch
from runner.train.loop import Callback, Run

Tensors = dict[str, list[Tensor]]  # by the name of a metric


class Diagnostics(Callback):
    """On its steps it copies the weights and waits for the device. On others it does nothing."""

    def __init__(self, every: int) -> None:
        self.every, self._is_due, self._hooks = every, False, contextlib.ExitStack()

    def on_start(self, run: Run) -> None:
        self.model = model = run.model
        layers = model.layers()
        # A tied weight counts in the layer that it is named after.
        self._layer_of = {
            shard: max((layer for layer in layers if shard.name.startswith(f"{layer}.")), key=len)
            for shard in model.shards
            if shard.first_copy and shard.name in model.names
        }
        self._trainable = [shard for shard in self._layer_of if shard.trainable]
        mine = {
            "activation_rms": list(layers),
            "weight_norm": list(self._layer_of.values()),
            "grad_norm": [self._layer_of[shard] for shard in self._trainable],
        }
        mine["update_norm"] = mine["grad_norm"]
        ranks = model.mesh.host.all_gather_object({kind: set(mine[kind]) for kind in mine})
        self._layers = {kind: sorted(set().union(*(r[kind] for r in ranks))) for kind in mine}

    def before_step(self, run: Run) -> None:
        self._is_due = (run.step + 1) % self.every == 0
        if self._is_due:
            self._token_norms = self._collect("activation_rms", ())
            self._elements = dict.fromkeys(self._token_norms, 0)
            mesh = self.model.mesh
            if mesh.sequence_parallel or mesh.tp.rank == 0:  # other tp ranks have copies
                for stage in self.model.stages():
                    self._hooks.enter_context(stage.register_output_hook(self._on_output))

    def rank_values(self) -> Mapping[str, float]:
        """At this point the gradients are complete, and neither clipped nor applied."""
        if not self._is_due:
            return {}
        self._hooks.close()
        grads = self._collect("grad_norm", ((s, own_elements(s, s.grad)) for s in self._trainable))
        self._grad_norms = reproducible_norms(grads, 2, self.model.mesh)
        self._before = {s: own_elements(s, s.value).clone() for s in self._trainable}
        return self._elements

    def on_step(self, run: Run) -> None:
        if not self._is_due:
            return
        weights = {shard: own_elements(shard, shard.value) for shard in self._layer_of}
        updates = (
            (shard, self._before.pop(shard).sub_(weights[shard])) for shard in self._trainable
        )
        tensors = self._collect("weight_norm", weights.items())
        tensors |= self._collect("update_norm", updates)
        elements = {name: sum(run.stats.by_rank[name]) for name in self._elements}
        for name, own in self._token_norms.items():
            if elements[name]:  # the last layer gives a loss, and no activations
                tensors[name] = [torch.cat(own)] if own else []
        # An integer accumulator can't hold an inf or a NaN, so after one its contents mean nothing.
        has_integers = self.model.mesh.numerics.accumulator_dtype is not None
        overflowed = has_integers and not run.stats.finite
        for name, norm in self._grad_norms.items():
            run.log(name, math.nan if overflowed else norm * run.stats.unscale)
        for name, norm in reproducible_norms(tensors, 2, self.model.mesh).items():
            run.log(name, norm / elements.get(name, 1) ** 0.5)

    def _collect(self, kind: str, tensors: Iterable[tuple[Shard, Tensor]]) -> Tensors:
        """This rank's `tensors` by layer, with an entry for each layer of any rank."""
        collected: Tensors = {f"layers/{layer}/{kind}": [] for layer in self._layers[kind]}
        for shard, tensor in tensors:
            if tensor.numel():
                collected[f"layers/{self._layer_of[shard]}/{kind}"].append(tensor)
        return collected

    def _on_output(self, layer: str, output: Tensor, batch: Batch) -> None:
        """Only the training pass counts, and not a reference's or a rollout's."""
        if output.is_floating_point() and torch.is_grad_enabled():
            if batch.most_labels is not None:  # its other tokens depend on the micro-batch
                output = output[own_positions(batch.fields["labels"], self.model.mesh) != IGNORE]
            name = f"layers/{layer}/activation_rms"
            self._token_norms[name].append(output.detach().float().norm(dim=-1).flatten())
            self._elements[name] += output.numel()
