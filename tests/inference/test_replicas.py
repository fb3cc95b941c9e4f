import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from runner.assembly import get_model
from runner.distributed.groups import Group
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.inference.codec import Codec
from runner.inference.options import Options
from runner.inference.ranks import Replica
from runner.inference.replicas import Ask, Decoder
from runner.job.loaded import WholeModel
from runner.kernels import cpu
from runner.nn.batch import Batch
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support import USER_CODE, on_ranks, tiny_config

LIVELY = ("model.init_std=0.3", "model.max_positions=64", "model.layers=2")
LLAMA = (*LIVELY, "model=llama", "model.kv_heads=2", "generate.batch_size=6")
EXPERTS = ("model.moe.experts=4", "model.vocab_size=400")


def asks_of(*groups):
    """For each (prompt's length, completions): a group, whose lengths differ."""
    return [
        Ask(
            list(range(length, 2 * length)),
            Options(2 + 5 * (length + n) % 11, 0.7),
            100 * length + n,
        )
        for length, size in groups
        for n in range(size)
    ]


ASKS = asks_of((5, 4), (19, 2), (1, 3), (8, 7), (30, 1))


def decoder_of(mesh, config):
    return Decoder(get_model(config, mesh), Codec.of(config.model, byte_tokenizer()), config)


@contextlib.contextmanager
def spying_on(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def answers_in_turn(mesh, _, configs, fits=True):
    """For each config: the answers to `ASKS`, and to one ask, which leaves replicas idle."""
    found = []
    with mock.patch("runner.distributed.data_parallel.all_have_room", return_value=fits):
        for config in configs:
            decoder = decoder_of(mesh, config)
            found.append(decoder.answer(ASKS[:1]) + decoder.answer(ASKS))
    return found


def assert_close(answers, expected):
    assert [(a.tokens, a.text, a.ending) for a in answers] == [
        (a.tokens, a.text, a.ending) for a in expected
    ]
    for answer, other in zip(answers, expected, strict=True):
        assert answer.log_probs == pytest.approx(other.log_probs, abs=1e-3)


@pytest.mark.fast
@pytest.mark.parametrize(
    "options",
    [
        Options(9, 1.0),
        Options(9, 0.6, min_tokens=9, repetition_penalty=1.3),
        Options(9, 1.7, top_k=5, top_p=0.9),
        Options(9, 0.0),
        Options(9, 0.5, top_k=1),
    ],
)
def test_log_probs_are_tempered_but_not_filtered(options):
    config = tiny_config(*LLAMA, "model.vocab_size=300")
    decoder = decoder_of(Mesh(config.parallel), config)
    asks = [ask._replace(options=options) for ask in ASKS]
    for ask, answer in zip(asks, decoder.answer(asks), strict=True):
        logits = WholeModel(decoder.model, config.model)([ask.prompt + answer.tokens[:-1]])
        logits = logits[0, len(ask.prompt) - 1 :] / (1 if options.greedy else options.temperature)
        expected = logits.log_softmax(1)[range(len(logits)), answer.tokens]
        assert answer.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
        written = bytes(token for token in answer.tokens if token < 256)
        assert answer.text == written.decode(errors="replace")


@pytest.mark.fast
def test_a_stop_string_ends_an_answer():
    config = tiny_config(*LLAMA)
    decoder, ask = decoder_of(Mesh(config.parallel), config), Ask([1, 2], Options(40), 0)
    (whole,) = decoder.answer([ask])
    at, token = next((at, t) for at, t in enumerate(whole.tokens) if t < 128)
    stopping = ask._replace(options=replace(ask.options, stop=(chr(token),)))
    (cut,) = decoder.answer([stopping])
    assert (cut.tokens, cut.ending) == (whole.tokens[: at + 1], "stop")


@pytest.mark.fast
def test_a_later_call_has_the_new_weights_and_checks_no_cache():
    config = tiny_config(*LIVELY, f"model.mlp={USER_CODE / 'decoding_layers.py'}:Mlp")
    used, fresh = (decoder_of(Mesh(config.parallel), config) for _ in range(2))
    before = used.answer(ASKS)
    for decoder in (used, fresh):
        with decoder.model.changing_weights(), torch.no_grad():
            for weight in decoder.model.parameters():
                weight.mul_(1.5)
    with spying_on(Replica, "run") as run:
        used.answer([Ask([1, 2], Options(1), 0)])
    assert run.call_count == 1 and not run.call_args.args[0].cache.used
    assert before != used.answer(ASKS) == fresh.answer(ASKS)


def test_exact_answers_have_the_same_bits_on_any_layout():
    def configs(*layout):
        wrappers = "ddp=torch", "ddp=fsdp precision=bf16", "optim.zero=true model.lora.rank=2"
        exact = *LLAMA, "train.exact=true", "train.exact_max_tp=2", "train.micro_batch=1"
        return [tiny_config(*exact, *wrapper.split(), *layout) for wrapper in wrappers]

    alone = configs("launcher.threads=2")
    (expected,) = on_ranks(answers_in_turn, alone[0], alone)
    for layout in ("parallel.dp=3", "parallel.tp=2 parallel.pp=2"):
        split = configs(*layout.split())
        assert all(found == expected for found in on_ranks(answers_in_turn, split[0], split))


@pytest.mark.parametrize(
    ("layout", "fits"),
    [("parallel.dp=4 parallel.ep=2", True), ("parallel.dp=2 parallel.pp=2", False)],
)
def test_replicas_that_communicate_in_each_pass_keep_in_step(layout, fits):
    def configs(*layout):
        models = LLAMA, (*LIVELY, "model=t5", "generate.batch_size=4")
        return [tiny_config(*model, *EXPERTS, "ddp=fsdp", *layout) for model in models]

    expected = answers_in_turn(Mesh(configs()[0].parallel), None, configs())
    split = configs(*layout.split())
    first, *others = on_ranks(answers_in_turn, split[0], split, fits)
    assert all(other == first for other in others)
    for answers, wanted in zip(first, expected, strict=True):
        assert_close(answers, wanted)


def work_of_a_rank(mesh, config):
    decoder = decoder_of(mesh, config)
    no_room = Ask([1] * 9, Options(None, max_length=5), 0)
    with pytest.raises(InputError, match="no room"):
        decoder.answer([*ASKS, no_room])
    decoder.answer(ASKS)
    buckets = decoder.model.data_parallel.buckets
    with spying_on(Replica, "run") as run, spying_on(Group, "start_all_gather_into") as gather:
        decoder.answer(asks_of((5, 4), (7, 4)))
    rows = [row for call in run.call_args_list for row in call.args[1].rows]
    kept = sum(bucket.weights.untyped_storage().nbytes() for bucket in buckets)
    return (
        [len(row.tokens) for row in rows if not row.start],
        gather.call_count / len(buckets),
        kept,
    )


def test_under_fsdp_a_replica_decodes_its_own_groups_and_gathers_once():
    found = on_ranks(work_of_a_rank, tiny_config(*LLAMA, "ddp=fsdp", "parallel.dp=2"))
    assert found == [([5] * 4, 1, 0), ([7] * 4, 1, 0)]


def with_learned_adapters(decoder):
    with decoder.model.changing_weights():
        for shard in decoder.model.trainable:
            if shard.name.endswith("lora_B"):
                whole = torch.randn(
                    shard.placement.shape, generator=torch.Generator().manual_seed(0)
                )
                shard.value.copy_(0.2 * whole[tuple(slice(r.start, r.stop) for r in shard.box)])
    return decoder


def errors_of_fast_paths(mesh, _, configs):
    """For each config, how far the log-probabilities are from those of training's forward pass."""
    errors = []
    for config in configs:
        decoder = with_learned_adapters(decoder_of(mesh, config))
        with (
            mock.patch("runner.kernels.cpu.PACK_MIN_ELEMENTS", 1),
            mock.patch("runner.kernels.decode_attention.BY_GROUPS_MIN_ELEMENTS", 1),
            spying_on(cpu, "multiply_packed") as packed,
            spying_on(cpu, "weighted_sums") as by_groups,
        ):
            asks = [*ASKS, Ask([3, 4], Options(40, 0.7), 0)]
            answers = decoder.answer(asks)
            assert by_groups.called and packed.called == torch.backends.mkldnn.is_available()
            packed.reset_mock()
            differences = []
            for ask, answer in zip(asks, answers, strict=True):
                tokens = torch.tensor([ask.prompt + answer.tokens[:-1]])
                (logits,) = (
                    Pipeline(decoder.model).run([Batch({"tokens": tokens})], Objective()).results
                )
                expected = (logits[0, len(ask.prompt) - 1 :] / 0.7).log_softmax(1)
                expected = expected[range(len(expected)), answer.tokens]
                differences += (expected - torch.tensor(answer.log_probs)).abs().tolist()
            assert not packed.called, "the copies are gone"
        errors.append(sum(differences) / len(differences))
    return errors


def test_packed_weights_and_joined_adapters_give_what_training_computes():
    variants = [
        "model.bias=true model.window=6",
        "model.lora.rank=2 model.lora.targets=['*.value','*.down','*.up']",
        "model.lora.rank=2 precision=bf16",
    ]
    configs = [tiny_config(*LLAMA, "parallel.tp=2", *variant.split()) for variant in variants]
    for plain, merged, half in on_ranks(errors_of_fast_paths, configs[0], configs):
        assert plain < 1e-4 and merged < 1e-4 and half < 0.05


@pytest.mark.fast
def test_gradients_that_were_dropped_can_be_learned_again():
    config = tiny_config(*LLAMA)
    model = get_model(config, Mesh(config.parallel))
    codec, tokens = Codec.of(config.model, byte_tokenizer()), torch.arange(16).view(2, 8)

    def gradients():
        fields = {"tokens": tokens, "labels": tokens + 1}
        Pipeline(model).run([Batch(fields)], Objective(), loss_scale=1.0)
        model.finish_gradients()
        return torch.cat([shard.grad.flatten() for shard in model.trainable])

    def run(*arguments):
        sizes.update(shard.grad.untyped_storage().nbytes() for shard in model.trainable)
        return original(*arguments)

    expected, sizes, original = gradients(), set(), Replica.run
    with mock.patch.object(Replica, "run", run):
        Decoder(model, codec, config).answer(ASKS, drops_gradients=True)
    assert sizes == {0} and torch.equal(gradients(), expected)
