"""A user's callbacks, which the tests name in `callbacks`."""

import numpy as np
import torch

from runner import api


class Averaging(api.Callback):
    """Its state has every kind of value that a checkpoint promises to keep."""

    def __init__(self):
        self.total, self.by_step, self.last = torch.zeros(2), {}, (np.float64(0), None, {"a"})

    def on_step(self, run):
        self.total += run.metrics["train/loss"]
        self.by_step[run.step] = np.arange(2)
        self.last = (self.last[0] + 1, *self.last[1:])
        run.log("mine/mean", self.total[0] / run.step)
        run.log("mine/sum", sum(step * values[1] for step, values in self.by_step.items()))
        run.log("mine/calls", self.last[0])
        if "valid/loss" in run.metrics:
            run.log("mine/gap", run.metrics["valid/loss"] - run.metrics["train/loss"])

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class OnTheLastRank(api.Callback):
    """Only the last rank counts, logs and stops."""

    calls = 0

    def on_step(self, run):
        mesh = run.model.mesh
        if mesh.rank == mesh.world.size - 1:
            self.calls += 1
            run.log("last/calls", self.calls)
            if run.step == 2:
                run.stop()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Norm(api.Callback):
    def on_step(self, run):
        run.log("mine/norm", torch.cat([p.flatten() for p in run.model.parameters()]).norm())


class Unsavable(api.Callback):
    def state_dict(self):
        return {"range": np.random.default_rng()}


class UnsavableLater(api.Callback):
    state = None

    def on_step(self, run):
        self.state = (lambda: None) if run.step >= 2 else None

    def state_dict(self):
        return {"state": self.state}


class NeedsArguments(api.Callback):
    def __init__(self, patience):
        self.patience = patience


class Overwrites(api.Callback):
    def on_step(self, run):
        run.log("train/loss", 0.0)


class LogsAVector(api.Callback):
    def on_step(self, run):
        run.log("vector", torch.ones(2))


class Unrelated:
    pass
