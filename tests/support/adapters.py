"""Bases and adapters that `transformers` and `peft` make."""

import peft
import torch

from runner import api
from runner.__main__ import main
from tests.support import theirs

RUN = ("data.seq_len=16", "train.global_batch=4", "eval.batches=1", "device=cpu")
TOKENS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))
TOKENS[:, 2:6] = torch.tensor([3, 32, 101, 256])  # which tests train the rows of


def save_base(kind, folder):
    return theirs.save_random(kind, folder, t5_query_scale=0.3)


def save_adapter(base, folder, vocabulary=None, **options):
    """Every tensor that PEFT would train is moved from its initial value."""
    torch.manual_seed(0)
    model = theirs.load(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=True if vocabulary else "auto")
    return model


def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **decoder).logits


def our_logits(source, *overrides):
    return api.load(source, ["device=cpu", *overrides]).model(TOKENS)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def export(folder, *overrides):
    assert main(["task=export", f"export.out={folder}", *overrides]) == 0
    return folder
