"""What can't be loaded from a Megatron-LM checkpoint is refused, by name."""

import shutil

import pytest
import torch

from tests.support import refusal
from tests.support.megatron import edited


@pytest.fixture
def refused(capfd, tmp_path):
    def message(path, *overrides):
        source = f"checkpoint.load={path}", "data.tokenizer=byte"
        return refusal(
            capfd,
            "task=export",
            "export.format=safetensors",
            *source,
            f"export.out={tmp_path}/out",
            *overrides,
        )

    return message


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"num_experts": 8, "squared_relu": True}, "num_experts=8, squared_relu=True"),
        ({"softmax_type": "off-by-one"}, "softmax_type=off-by-one"),
        ({"position_embedding_type": "none"}, "position_embedding_type=none"),
        ({"window_size": (4, 4)}, "window_size=(4, 4)"),
        ({"num_layers": 3}, "no place for its layers.3."),
        ({"num_layers": 5}, "lack layers.4."),
        ({"num_layers": None}, "lack num_layers"),
        (
            {"num_query_groups": 2},
            "linear_qkv.weight has shape [128, 32], but its args make it [96",
        ),
        ({"add_qkv_bias": True}, "lack layers.0.self_attention.linear_qkv.bias"),
        ({"untie_embeddings_and_output_weights": False}, "output_layer.weight differs"),
        ({"padded_vocab_size": 256}, "256 rows, but data.tokenizer=byte has 257 ids"),
    ],
    ids=str,
)
def test_args_that_we_cannot_follow(written, refused, args, said, tmp_path):
    assert said in refused(edited(written / "llama", tmp_path / "copy", **args))


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda s: s["model"].update({"pooler.weight": torch.ones(2)}), "its pooler.weight"),
        (
            lambda s: s["model"].update({"a.weight": torch.ones(2).char()}),
            "a.weight is not a plain",
        ),
        (lambda s: s.pop("args"), "no `args`"),
    ],
)
def test_content_that_we_cannot_use(written, refused, edit, said, tmp_path):
    assert said in refused(edited(written / "llama", tmp_path / "copy", edit))


@pytest.mark.parametrize("cut", [False, True], ids=["missing", "cut short"])
@pytest.mark.parametrize(
    "name",
    [
        "torch/iter_0000100/mp_rank_01_001/model_optim_rng.pt",
        "torch_dist/iter_0000100/__2_1.distcp",
        "torch_dist/iter_0000100/.metadata",
    ],
)
def test_a_damaged_file(written, refused, name, cut, tmp_path):
    file = shutil.copytree(written / "llama", tmp_path / "copy") / name
    if cut:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    else:
        file.unlink()
    assert file.name in refused(tmp_path / "copy" / name.partition("/")[0])


def test_keys_that_do_not_go_with_it(written, refused, capfd):
    path = written / "llama/torch"
    message = refusal(capfd, "task=eval", f"checkpoint.load={path}")
    assert "set data.tokenizer" in message
    assert "tokenizer_type=GPT2BPETokenizer, vocab_file=gpt2-vocab.json" in message
    assert "has model.layers=4" in refused(path, "model.layers=2")
    assert "has model.vocab_size=320" in refused(path, "model.vocab_size=400")
    assert "has no EMA" in refused(path, "checkpoint.weights=ema")
    assert "only the weights" in refused(f"[{path},{path}]")
    assert "only the weights" in refusal(capfd, f"checkpoint.branch={path}_dist/iter_0000100")
