"""Tiny tokenizers, trained on the spot."""

import base64
import json
from functools import cache

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY = 384
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_CORPUS = [
    "Mara keeps the lighthouse on Gull Rock. She is dry-witted and kind.",
    "A storm has stranded a visitor at the lighthouse, and the boat will not come before morning.",
    "Thank you! How long do storms last out here? Come in, before the wind takes the door.",
    "The quick brown fox jumps over the lazy dog while the user and the assistant talk about their persona.",
]


@cache
def byte_level():
    """Like Llama 3's: any text survives a round trip, and a BOS is added."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def save_tokenizer(folder):
    byte_level().save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_sentencepiece(folder):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_CORPUS),
            model_writer=file,
            vocab_size=VOCABULARY,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_tekken(folder):
    """Mistral's format, alone. Byte b has the id 16 + b, and "he" the next one."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink(missing_ok=True)
    # As in Mistral's files, more tokens are listed than the model has.
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", *(bytes([1, byte]) for byte in range(200))]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    file = {
        "config": {
            "pattern": r" ?\p{L}+|\s+|.",
            "default_vocab_size": VOCABULARY,
            "default_num_special_tokens": 16,
            "num_vocab_tokens": len(tokens),
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(special)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(file))
