"""QK-norms, scaled RoPE, replicated key-value heads and the experts' bias on GPUs."""

import pytest

from tests.cuda.measuring import syncs_of_a_step
from tests.support import assert_same_run, on_ranks, tiny_config, train
from tests.support.runs import GPU_RUN, MOE

pytestmark = pytest.mark.gpu

GEMMA = "model=gemma3 model.window=5 model.window_pattern=SF model.qk_norm=projection"
YARN = "model.rope.scaling=yarn model.rope.factor=4 model.rope.fraction=0.5"


def test_they_train_as_on_the_cpu_and_the_bias_adds_no_host_sync(machine, tmp_path):
    run = (*GPU_RUN, *MOE, *GEMMA.split(), *YARN.split())
    found = machine.train(tmp_path / "gpu", *run, "parallel.tp=2")
    assert_same_run(found, train(tmp_path / "cpu", *run))

    def syncs(balance):
        config = tiny_config(*MOE, "device=cuda", "precision=bf16", f"model.moe.balance={balance}")
        return len(machine.call(on_ranks, syncs_of_a_step, config)[0])

    assert syncs("bias") == syncs("loss")
