"""Small tokenizers and chat models in the forms that Hugging Face folders have."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = ["Question: is it red Answer: yes", "the small cat sleeps\n", "what colour is it? no"] * 9
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot|>{% endfor %}"


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _trained(backend, 300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def sentencepiece_style():
    """As Llama 2's tokenizer.json: a normalizer adds the first space, and `<s>` begins a text."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    _trained(backend, 80)
    definition = json.loads(backend.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def _trained(backend, size, **options):
    special = ["<unk>", "<s>", "</s>", "<|eot|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, show_progress=False, **options
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def write_files(folder, files):
    """Text is written as it is, and anything else as JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, "utf-8")
    return folder


def save_chat_model(folder, seed=0, pad_token="<unk>", **saving):
    """A random Llama with two end tokens. A new `pad_token` gets an id beyond its embedding."""
    backend = sentencepiece_style()
    ids = {"bos_token_id": 1, "eos_token_id": [2, 3], "pad_token_id": 0}
    config = transformers.LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.3,
        **ids,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.LlamaForCausalLM(config)
    model.generation_config = transformers.GenerationConfig(do_sample=True, temperature=0.6, **ids)
    model.save_pretrained(folder, **saving)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=pad_token,
        padding_side="left",
        model_max_length=64,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def meaning(folder, texts):
    """All that `AutoTokenizer` makes of a folder."""
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "padding_side", "chat_template")
    ids = [theirs(text).input_ids for text in texts]
    return {name: getattr(theirs, name) for name in (*names, "model_max_length")} | {
        "vocabulary": theirs.get_vocab(),
        "special": set(theirs.all_special_tokens),
        "ids": ids,
        "plain ids": [theirs(text, add_special_tokens=False).input_ids for text in texts],
        "texts": theirs.batch_decode(ids, skip_special_tokens=True),
    }
