import pytest
import torch

from tests.support.generation import generate, tokens_of

pytestmark = pytest.mark.hub

CONTINUED = ["The capital of France is", "def main():\n", "Café ☕ and a much longer prompt, as in"]
ANSWERED = ["translate English to German: The house is wonderful.", "cola sentence: He run."]


@pytest.mark.parametrize(
    ("name", "prompts", "tp"),
    [
        ("distilbert/distilgpt2", CONTINUED, 2),
        ("HuggingFaceTB/SmolLM2-135M", CONTINUED, 3),  # it has three key heads
        ("google-t5/t5-small", ANSWERED, 2),
    ],
    ids=["distilgpt2", "SmolLM2", "t5-small"],
)
def test_greedy_output_is_that_of_transformers(tmp_path, from_hub, name, prompts, tp):
    import transformers

    from_hub(name)
    answers = prompts is ANSWERED
    kind = transformers.AutoModelForSeq2SeqLM if answers else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    outputs = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    end, start = tokenizer.eos_token_id, 1 if answers else inputs.input_ids.size(1)
    expected = [ids[: [*ids, end].index(end) + 1] for ids in outputs[:, start:].tolist()]
    for layout in ([], [f"parallel.tp={tp}", "parallel.pp=2"]):
        rows = generate(tmp_path, f"model.pretrained={name}", prompts, "generate.top_k=1", *layout)
        assert tokens_of(rows) == expected
        texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
        assert [row["text"] for row in rows] == texts
