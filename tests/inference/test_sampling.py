from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from runner.config.generate import GenerateConfig
from runner.inference.codec import Codec
from runner.inference.completion import Completion
from runner.inference.options import Options
from runner.inference.sampling import draw_tokens
from runner.inference.steps import SamplingParams
from runner.kernels import cpu
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support.kernels import check_mixed_rows

pytestmark = pytest.mark.fast

PROBS = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])


@pytest.mark.parametrize(
    ("draw", "weights"),
    [
        (SamplingParams(1.0), PROBS.tolist()),
        (SamplingParams(0.5), (PROBS**2).tolist()),
        (SamplingParams(0.0), [0, 1, 0, 0, 0]),
        (SamplingParams(0.0, banned=(1,)), [0, 0, 0, 1, 0]),
        (SamplingParams(1.0, top_k=2), [0, 4, 0, 3, 0]),
        (SamplingParams(1.0, top_k=99), PROBS.tolist()),
        (SamplingParams(1.0, top_p=0.71), [0, 40, 0, 30, 15]),
        (SamplingParams(1.0, top_p=1e-9), [0, 1, 0, 0, 0]),
        (SamplingParams(1.0, top_k=3, top_p=0.8), [0, 4, 0, 3, 0]),
    ],
)
@pytest.mark.parametrize("in_blocks", [False, True])
def test_tokens_come_as_often_as_they_should(draw, weights, in_blocks):
    draws = [draw._replace(seed=seed) for seed in range(2000)]
    counts = Counter(draw_tokens(PROBS.log().expand(2000, -1), draws, in_blocks=in_blocks).tolist())
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    shares = [counts[token] / 2000 for token in range(5)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.035)


def test_drawing_in_blocks_passes_a_chi_squared_test():
    logits = torch.randn(70, generator=torch.Generator().manual_seed(0))
    draws = [SamplingParams(1.3, seed=seed) for seed in range(50_000)]
    counts = draw_tokens(logits.expand(len(draws), -1), draws, in_blocks=True).bincount()
    expected = len(draws) * (logits / 1.3).softmax(0)
    assert ((counts - expected) ** 2 / expected).sum() < 111  # as for 99.9% of fair samples


def test_a_wide_nucleus_is_not_cut_short():
    logits = -torch.arange(4000) * 1e-6
    draws = [SamplingParams(1.0, top_p=0.5, seed=seed) for seed in range(100)]
    assert 1800 < draw_tokens(logits.expand(100, -1), draws).max() < 2001


def test_ties_at_a_rows_top_k_dont_depend_on_the_other_rows():
    logits = torch.randn(300, 500, generator=torch.Generator().manual_seed(0)).round()
    draws = [SamplingParams(1.0, top_k=(20, 200)[seed % 2], seed=seed) for seed in range(300)]
    alone = [int(draw_tokens(row[None], [draw])) for row, draw in zip(logits, draws, strict=True)]
    assert draw_tokens(logits, draws).tolist() == alone


def test_each_row_of_a_batch_is_drawn_by_its_own_settings():
    check_mixed_rows("cpu")


@pytest.mark.parametrize(("prompt", "banned"), [(b"a:", (10,)), (b":a", ())])
def test_a_newline_can_be_banned_after_a_colon(prompt, banned):
    options = Options(newline_after_colon=False)
    completion = Completion(Codec(byte_tokenizer(), 9), list(prompt), options, seed=0)
    assert completion.next_row(9, cached=True).draw.banned == banned


def test_penalties_and_bans_read_no_tensor_on_the_host():
    draw = SamplingParams(1.0, 3, banned=(1,), min_p=0.1, repetition_penalty=2, penalized=(0, 3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        draw_tokens(PROBS.log().expand(2, -1), [draw, SamplingParams(0.0)])
    called = {event.name for event in profile.events() if event.cpu_parent is None}
    assert "aten::index_put" in called
    assert not called & {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::masked_select"}


def test_a_stop_string_may_spell_its_newline():
    assert Options.of(GenerateConfig(stop=[r"\n\n", "."])).stop == ("\n\n", ".")


def test_top_p_decays_down_to_its_bound():
    options = Options(top_p=0.8, top_p_decay=0.5, top_p_bound=0.15)
    assert [options.top_p_after(count) for count in range(4)] == [0.8, 0.4, 0.2, 0.15]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_matmuls_equal_plain_ones(rows, dtype):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 301), torch.randn(rows, 256, 2).transpose(1, 2).to(dtype)
    expected = F.linear(*(tensor.to(dtype).double() for tensor in (x, layer.weight, layer.bias)))
    cpu.pack(layer.weight, dtype)
    with torch.no_grad():
        layer.weight.zero_()  # so that only the packed copy gives the right answer
        torch.testing.assert_close(
            cpu.packed_linear(x, layer.weight, layer.bias), expected.to(dtype)
        )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("amd", [False, True])
@pytest.mark.parametrize("rows", [0, 1])
def test_a_packed_weight_takes_one_row_or_none(amd, rows, monkeypatch):
    monkeypatch.setattr(cpu, "_is_amd", lambda: amd)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 301), torch.randn(rows, 3, 512)[:, -1:, ::2]
    cpu.pack(layer.weight, torch.float32)
    with torch.no_grad():
        found = cpu.packed_linear(x, layer.weight, layer.bias)
        torch.testing.assert_close(found, layer.double()(x.double()).float() if rows else None)
