"""A run's batches, and what a checkpoint saves so that they continue on any layout."""

from runner.checkpoint.finding import Checkpoint
from runner.config.schema import Config
from runner.config.timeline import Progress
from runner.data.blending import Mixture, plan_mixtures
from runner.data.iterators import DataIterators, HeldOut, Share
from runner.data.preprocessing.corpus import Corpus
from runner.distributed.mesh import Mesh
from runner.train.objectives import sample_format_of
from runner.train.state import Snapshot, Stateful, saved_progress


class TrainingData(Stateful):
    """A sample is a function of its number, so no iterator is saved: only the mixtures that have
    applied so far, and the number of validation samples read."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self.config, self.corpus, self.format = config, corpus, sample_format_of(config)
        self.mixtures = plan_mixtures(config, corpus, Progress())
        self._valid_samples = 0

    def start(self, progress: Progress, mesh: Mesh) -> None:
        """Begin reading this rank's share of what follows `progress`."""
        share = Share(mesh.dp.rank, mesh.dp.size)
        self.iterators = DataIterators(
            self.config, self.corpus, progress, share, self.mixtures, self.format
        )
        self.train = self.iterators.train

    def next_validation(self) -> dict[str, HeldOut]:
        """The sets of the next validation, by their metrics' prefix."""
        after = None if self.config.eval.fixed else self._valid_samples
        valid = self.iterators.held_out("valid", after)
        self._valid_samples += sum(len(each.positions) for each in valid.values())
        return valid | self.iterators.named()

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values["blend"] = [mixture._asdict() for mixture in self.mixtures]
        snapshot.counters["valid_samples"] = self._valid_samples

    def restore(self, checkpoint: Checkpoint) -> None:
        saved, progress = checkpoint.manifest.state, saved_progress(checkpoint, self.config)
        earlier = [Mixture(**mixture) for mixture in saved["blend"]]
        self.mixtures = plan_mixtures(self.config, self.corpus, progress, earlier)
        self._valid_samples = saved["progress"]["valid_samples"]
