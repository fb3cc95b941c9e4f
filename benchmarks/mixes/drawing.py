"""Drawing a mix from a seed."""

import itertools
import math
import random
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mixes.features import BASE, FEATURES, LAYOUT_OPTIONS, MACHINE, STEPS, Grid, Settings
from runner.config.references import is_reference

# How often a grid is drawn, by its number of ranks. Those of eight are many, and slow.
GRID_WEIGHTS = {2: 12, 3: 3, 4: 10, 6: 0.5, 8: 1}
GRIDS = [
    (tp, cp, pp, dp)
    for tp, cp, pp, dp in itertools.product((1, 2, 4), *[(1, 2, 3, 4)] * 3)
    if tp * cp * pp * dp in GRID_WEIGHTS
]


@dataclass(frozen=True)
class Mix:
    features: tuple[str, ...]
    settings: Settings  # of all its commands
    layouts: tuple[Settings, Settings]
    stop_at: int  # the last step on the first layout
    retypes: bool = True  # if not, the resume gets only its layout, and keys that name code

    def commands(self, folder: Path, inputs: Path) -> list[Settings]:
        """The single process, the first layout, and the resume on the second, in that order.

        Before them comes the run that they start from, if there is one.
        """
        first, second = self.layouts
        shared = {
            key: value.replace("INPUTS", str(inputs)).replace("EARLIER", str(folder / "earlier"))
            for key, value in self.settings.items()
            if value
        }
        code = {key: value for key, value in shared.items() if is_reference(value)}
        resume = shared if self.retypes else settings_of(MACHINE) | code
        commands = [
            shared | {"run_dir": str(folder / "one")},
            shared | first | {"train.stop_at": str(self.stop_at), "run_dir": str(folder / "mixed")},
            resume | second | {"run_dir": str(folder / "mixed")},
        ]
        if "EARLIER" in self.settings.values():
            later = ("checkpoint.load", "model.lora.")
            later += ("objective",) * ("objective.teacher" in shared)
            base = {key: value for key, value in shared.items() if not key.startswith(later)}
            if "objective.teacher" in shared:  # it must know something else than the student
                base |= {"seed": f"1{shared['seed']}1", "model.init_std": "0.1"}
            commands.insert(0, base | {"train.stop_at": "1", "run_dir": str(folder / "earlier")})
        return commands


def draw_mix(seed: int) -> Mix:
    rng = random.Random(seed)
    names = _draw_features(rng, rng.randint(4, 6))
    settings = settings_of(BASE) | {"seed": str(seed)}
    for name in names:
        settings |= _draw_variant(rng, FEATURES[name].overrides)
    excluded = {other for name in names for other in FEATURES[name].excludes}
    first = second = _draw_layout(rng, settings, excluded)
    while second == first:
        second = _draw_layout(rng, settings, excluded)
    stages = (
        int(layout["parallel.pp"]) * int(layout.get("parallel.virtual_stages", 1))
        for layout in (first, second)
    )
    settings["model.layers"] = str(max(2, *stages))
    return Mix(
        tuple(names), settings, (first, second), rng.randint(1, STEPS - 1), rng.random() < 0.5
    )


def settings_of(overrides: str) -> Settings:
    return dict(item.split("=", 1) for item in overrides.split())


def arguments_of(settings: Settings) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def _draw_variant(rng: random.Random, overrides: str) -> Settings:
    return settings_of(rng.choice(overrides.split(" | ")))


def _draw_features(rng: random.Random, count: int) -> list[str]:
    names: list[str] = []
    while len(names) < count:
        free = [name for name in FEATURES if not any(_clash(name, other) for other in names)]
        names += rng.choices(free, [FEATURES[name].weight for name in free])
    return names


def _clash(one: str, other: str) -> bool:
    def bars(name: str, barred: str) -> bool:
        feature = FEATURES[name]
        slot = FEATURES[barred].slot or barred
        return slot == (feature.slot or name) or not {barred, slot}.isdisjoint(feature.excludes)

    return bars(one, other) or bars(other, one)


def _draw_layout(rng: random.Random, features: Settings, excluded: Collection[str]) -> Settings:
    """It names every axis, so that a resume keeps nothing of the layout before."""
    grids = [sizes for sizes in GRIDS if sizes[1] == 1 or "cp" not in excluded]
    (sizes,) = rng.choices(grids, [GRID_WEIGHTS[math.prod(sizes)] for sizes in grids])
    grid = Grid(*sizes, ddp=rng.choice(("torch", "local", "fsdp")))
    layout = settings_of(
        f"parallel.tp={grid.tp} parallel.cp={grid.cp} parallel.pp={grid.pp} parallel.dp={grid.dp} "
        f"ddp={grid.ddp} parallel.timeout_s=120"
    )
    for name, option in LAYOUT_OPTIONS.items():
        if name not in excluded and option.applies(grid, features) and rng.random() < option.chance:
            layout |= _draw_variant(rng, option.overrides)
    return layout
