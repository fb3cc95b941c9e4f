"""SimPO (Meng et al., 2024): DPO on mean log-probabilities, with a margin and no reference.

python -m runner +exp=chat_lora objective=dpo objective.provider=examples/simpo.py:SimPO \
    objective.beta=2 objective.options.gamma=1 data.path=preferences.jsonl
"""

import torch.nn.functional as F

from runner import api


class SimPO(api.DPO):
    uses_reference = False
    options = {"gamma": 0.5}
    logged = ["reward_accuracy"]

    def terms(self, log_probs, samples):
        lengths = (samples["labels"] != api.IGNORE).sum(-1)
        chosen, rejected = (self.beta * log_probs.sum(-1) / lengths).unbind(1)
        loss = -F.logsigmoid(chosen - rejected - self.options["gamma"])
        return {"loss": loss, "reward_accuracy": chosen > rejected}
