"""Published vocabularies, as llama.cpp keeps them for its own tests, against transformers.

Each is cut down to its bytes and the tokens that occur in the texts, which changes no result and lets it load quickly.
SPILLWAY_TEST_WHOLE_VOCABULARIES=1 keeps them whole.
"""

import functools
import os
import unicodedata

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.gguf.gguf_tokenizer_mapping import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.reader import read_gguf_metadata

import conversions
import gguf_files
import llama_cpp
from harness import serve

TEXTS = [
    "The  quick   brown fox\t\tjumps\n\n\n  over 1234567 dogs,   42 cats;\r\nI'LL say it's iPhoneXMLParser's.  ",
    "你好，世界！これは日本語です。한국어 ١٢٣ Ⅷ ½ नमस्ते สวัสดี Việt Nam cafe\u0301 A\u030a\u00a0\u3000",
    "😀👩\u200d👩\u200d👧 🇩🇪 ✅\ufe0f \U0002a6a5",
    "def f(x):\n        return x[0] // 2  # a/b\n\t}\n/* é */\n/usr/bin",
    " leading space",
]
# A vocabulary's file, and the `pre` to give it. The last six borrow tokens to try their patterns on.
# "unscored" is what the converter makes of SentencePiece when it has only a tokenizer.json.
CASES = [
    ("llama-spm", "default"), ("llama-spm", "unscored"),
    ("llama-bpe", "llama-bpe"), ("qwen2", "qwen2"), ("qwen35", "qwen35"), ("gemma-4", "gemma-4"),
    ("starcoder", "smollm"), ("starcoder", "refact"), ("llama-bpe", "gpt-4o"), ("llama-bpe", "tekken"),
    ("llama-bpe", "llama4"), ("llama-bpe", "minimax-m2"),
]  # fmt: skip
PREFIX = "tokenizer.ggml."
SEPARATOR = "\n__ggml_vocab_test__\n"


@functools.cache
def published(name):
    path = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    metadata, _ = read_gguf_metadata(str(path), (PREFIX + "tokens", PREFIX + "merges"))
    return {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}


def read(name, pre, texts):
    """A vocabulary's metadata, and the published id of each token that was kept."""
    keys = published(name) | {"pre": pre}
    text = " " + " ".join(texts + [unicodedata.normalize("NFC", text) for text in texts])
    letters = bytes_to_unicode()
    spelled = text.replace(" ", "▁") if keys["model"] != "gpt2" else "".join(letters[byte] for byte in text.encode())
    whole, named = os.environ.get("SPILLWAY_TEST_WHOLE_VOCABULARIES"), [key for key in keys if key.endswith("_id")]
    alphabet = set(letters.values()) if keys["model"] == "gpt2" else set()
    kept = [
        index
        for index, (token, kind) in enumerate(zip(keys["tokens"], keys["token_type"], strict=True))
        if whole or token in spelled or (kind != 1 and "PAD" not in token) or index == 0 or token in alphabet
    ]
    keys |= {key: [keys[key][index] for index in kept] for key in ("tokens", "token_type", "scores") if key in keys}
    keys |= {key: kept.index(keys[key]) for key in named}
    if "merges" in keys:
        tokens = set(keys["tokens"])
        keys["merges"] = [merge for merge in keys["merges"] if merge.replace(" ", "") in tokens]
    return keys, kept


def oracle(path, keys, request):
    """transformers' reading of the file, with what the family's own tokenizer has beyond that."""
    tokenizer, _ = convert_gguf_tokenizer(*get_gguf_tokenizer(str(path))[:2])
    pre = keys["pre"]
    if fixture := {"smollm": "smollm2", "refact": "granite"}.get(pre):
        own = Tokenizer.from_file(str(request.getfixturevalue(fixture) / "tokenizer.json"))
    elif family := {"qwen2": Qwen2Tokenizer, "qwen35": Qwen3_5Tokenizer}.get(pre):
        own = family().backend_tokenizer
    else:
        tokenizer.model.ignore_merges = keys["model"] == "gpt2" and pre != "minimax-m2"
        return tokenizer
    tokenizer.normalizer, tokenizer.pre_tokenizer = own.normalizer, own.pre_tokenizer
    return tokenizer


def echo(server, prompt):
    """The weights are random, so equal log-probabilities mean equal ids."""
    reply = server.post("/v1/completions", {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0})
    assert reply.status == 200, reply.text
    logprobs = reply.json()["choices"][0]["logprobs"]
    return logprobs["tokens"][:-1], logprobs["token_logprobs"][:-1]


@pytest.mark.parametrize(("name", "pre"), CASES)
def test_ids_equal_those_of_transformers(request, tmp_path, name, pre):
    records = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    recorded = records.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    keys, kept = read(name, pre, TEXTS + recorded)
    metadata = {PREFIX + key: value for key, value in keys.items()}
    metadata["general.architecture"] = "granitemoe" if pre == "refact" else "llama"
    path = gguf_files.tiny(tmp_path / "model.gguf", metadata)
    encode = functools.partial(oracle(path, keys, request).encode, add_special_tokens=False)
    if name == pre:
        # The oracle agrees with llama.cpp's records of the publisher's tokenizer, which lack Qwen's NFC.
        for text, line in zip(recorded, records.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
            if unicodedata.is_normalized("NFC", text):
                assert [kept[index] for index in encode(text).ids] == list(map(int, line.split()))
    if pre == "unscored":
        gguf_files.tiny(path, metadata | {PREFIX + "scores": [-1000.0] * len(kept)})

    added = [token for token, kind in zip(keys["tokens"], keys["token_type"], strict=True) if kind in (3, 4)]
    marked = "".join(f"{token}The {token} quick\n{token}" for token in added[:20] if "PAD" not in token)
    start = [keys["bos_token_id"]] if keys["model"] != "gpt2" or pre in ("llama-bpe", "tekken") else []
    with serve("--num-tokens", 4096, model=path) as server:
        for text in (*TEXTS, "".join(recorded), marked):
            assert echo(server, text) == echo(server, start + encode(text).ids), text
            assert server.post("/tokenize", {"prompt": text}).json()["tokens"] == start + encode(text).ids, text


@pytest.mark.parametrize(("name", "pre"), [CASES[0], *CASES[2:8]])
def test_a_tokenizer_survives_conversion_either_way(request, tmp_path, name, pre):
    """The way back starts from the family's own tokenizer.json, and ends in transformers' reading of our GGUF."""
    keys, _ = read(name, pre, TEXTS[:-1])
    metadata = {PREFIX + key: value for key, value in keys.items()}
    metadata["general.architecture"] = "granitemoe" if pre == "refact" else "llama"
    path, folder = gguf_files.tiny(tmp_path / "model.gguf", metadata), tmp_path / "folder"
    own = oracle(path, keys, request)
    wanted = [own.encode(text, add_special_tokens=False).ids for text in TEXTS[:-1]]
    conversions.convert(path, folder, "bf16")
    assert AutoTokenizer.from_pretrained(folder)(TEXTS[:-1], add_special_tokens=False).input_ids == wanted

    own.save(str(folder / "tokenizer.json"))
    conversions.convert(folder, tmp_path / "back", "q8_0")
    (back,) = (tmp_path / "back").iterdir()
    written = read_gguf_metadata(str(back), ())[0]
    assert written[PREFIX + "model"] == keys["model"]
    assert written.get(PREFIX + "pre") == {"refact": "gpt-2", "gemma-4": None}.get(pre, pre)
    assert [oracle(back, keys, request).encode(text, add_special_tokens=False).ids for text in TEXTS[:-1]] == wanted
