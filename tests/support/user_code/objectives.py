"""A user's rewards and objectives."""

from runner import api


def vowels(completion, record):
    """It differs between nearly all completions of a random model."""
    return sum(map(ord, completion)) % 7 + completion.count(record["answer"])


def raises(completion, record):
    return record["no such field"]


def infinite(completion, record):
    return float("inf")


def silent(completion, record):
    pass


class Focal(api.Objective):
    options = {"gamma": 2.0}
    logged = ["confidence"]

    def terms(self, log_probs, samples):
        confidence = log_probs.exp()
        weights = (1 - confidence) ** self.options["gamma"]
        return {"loss": -weights * log_probs, "confidence": confidence}


class WorstToken(api.Objective):
    """It needs whole sequences."""

    per = "sample"

    def terms(self, log_probs, samples):
        return {"loss": -log_probs.amin(1)}


class Summed(api.Objective):
    def terms(self, log_probs, samples):
        return {"loss": -log_probs.sum()}


class Undeclared(api.Objective):
    def terms(self, log_probs, samples):
        return {"loss": -log_probs, "more": log_probs}


class Clashing(api.Objective):
    logged = ["lr"]


class Detached(api.Objective):
    def terms(self, log_probs, samples):
        return {"loss": -log_probs.detach()}


class Unreferenced(api.Objective):
    def terms(self, log_probs, samples):
        return {"loss": samples["reference"] - log_probs}


class Unguarded(api.GRPO):
    def advantages(self, rewards):
        return rewards + float("nan")


class Reinforce(api.GRPO):
    per = "sample"

    def terms(self, log_probs, samples):
        return {"loss": -samples["reward"] * log_probs.sum(1)}
