"""Stop a run once its validation loss has stopped falling.

python -m runner callbacks=examples/early_stopping.py:EarlyStopping vars.patience=2
"""

import math

from runner import api


class EarlyStopping(api.Callback):
    """Stops after `vars.patience` validations in a row without a new best `valid/loss`."""

    def __init__(self) -> None:
        self.best, self.waited = math.inf, 0

    def on_start(self, run: api.Run) -> None:
        self._stop_if_out_of_patience(run)  # so that repeating the command trains no further

    def on_step(self, run: api.Run) -> None:
        if (loss := run.metrics.get("valid/loss")) is None:
            return
        self.best, self.waited = (loss, 0) if loss < self.best else (self.best, self.waited + 1)
        run.log("valid/best_loss", self.best)
        self._stop_if_out_of_patience(run)

    def state_dict(self) -> dict:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict) -> None:
        self.best, self.waited = state["best"], state["waited"]

    def _stop_if_out_of_patience(self, run: api.Run) -> None:
        if self.waited >= run.config.vars.get("patience", 3):
            run.stop()
