"""A run's batches, and what a checkpoint saves so that they continue on any layout."""

from collections.abc import Iterator

from runner.checkpoint.finding import Checkpoint
from runner.config.schema import Config
from runner.config.timeline import Progress
from runner.data.blending import Mixture, plan_mixtures
from runner.data.iterators import HeldOut, Share, build_train_valid_test_data_iterators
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
        """Create `train`, `valid` and `test`, with this rank's share of what follows `progress`."""
        share = Share(mesh.dp.rank, mesh.dp.size)
        self.train, valid, self.test = build_train_valid_test_data_iterators(
            self.config,
            self.corpus,
            progress,
            share,
            self.mixtures,
            self._valid_samples,
            self.format,
        )
        self.valid = self._counted(valid)

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values["blend"] = [mixture._asdict() for mixture in self.mixtures]
        snapshot.counters["valid_samples"] = self._valid_samples

    def restore(self, checkpoint: Checkpoint) -> None:
        saved, progress = checkpoint.manifest.state, saved_progress(checkpoint, self.config)
        earlier = [Mixture(**mixture) for mixture in saved["blend"]]
        self.mixtures = plan_mixtures(self.config, self.corpus, progress, earlier)
        self._valid_samples = saved["progress"]["valid_samples"]

    def _counted(self, valid: Iterator[dict[str, HeldOut]]) -> Iterator[dict[str, HeldOut]]:
        for sets in valid:
            self._valid_samples += len(sets["valid"].positions) if "valid" in sets else 0
            yield sets
