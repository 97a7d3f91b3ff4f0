"""No tokenizer, and no padding of a model's vocabulary, makes a reply lose text."""

import json
import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

import checkpoints
import harness
import scripted
import tiny

CHAT = "/v1/chat/completions"
GO = [{"role": "user", "content": "Go"}]
TEXTS = ["河水漫过了堤坝，龘龘。", "👩‍👩‍👧🎉🇳🇴", "Wave 波 волна 🌊, e\u0301 そして  파도\n\tend"]
# What Tekken was wrongly converted with.
FOREIGN_PATTERN = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(pre_tokenizer, texts, special=(scripted.END,), size=300):
    """A byte-level tokenizer. With few merges, many of its tokens begin or end inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"initial_alphabet": alphabet, "special_tokens": list(special), "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, **options))
    return tokenizer


def byte_fallback(with_bytes=True):
    """As those of Llama 2 and Mixtral."""
    pieces = ["<unk>", "▁", "河", "波", *map(chr, range(0x21, 0x7F)), "▁W"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256) if with_bytes]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "W")], unk_token="<unk>", byte_fallback=with_bytes))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(stages)
    tokenizer.add_special_tokens(["<unk>", scripted.END])
    return tokenizer


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def cluster(request):
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = trained(plain, TEXTS) if request.param == "byte-level" else byte_fallback()
    with scripted.cluster(scripted.model_metadata(tokenizer)) as cluster:
        yield cluster


def contents(server, **body):
    """A chat's content, streamed and whole."""
    body |= {"messages": GO}
    streamed = "".join(event["choices"][0]["delta"].get("content") or "" for event in server.stream(CHAT, body))
    return streamed, server.post(CHAT, body).json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("text", TEXTS)
def test_any_script_streams_whole(cluster, text):
    cluster.worker.say(text)
    assert cluster.worker.decode(cluster.worker.encode(text)) == text
    assert contents(cluster.server) == (text, text) and cluster.server.health()["warnings"] == []


def test_a_reply_that_is_cut_inside_a_character_loses_only_that_one(cluster):
    text = TEXTS[0] + TEXTS[1][:3]
    encoding = cluster.worker.tokenizer.encode(text)
    cluster.worker.say(encoding.ids)
    cut_characters = 0
    for limit in range(2, len(encoding.ids)):
        # The tokenizer knows which character the first token beyond the limit starts in.
        whole = encoding.offsets[limit][0]
        cut = encoding.offsets[limit - 1][1] > whole
        assert contents(cluster.server, max_tokens=limit) == (text[:whole] + "\ufffd" * cut,) * 2
        cut_characters += cut
    assert cut_characters > 2


def test_a_vocabulary_without_bytes_is_served_with_a_warning():
    with scripted.cluster(scripted.model_metadata(byte_fallback(with_bytes=False))) as cluster:
        health = cluster.server.health()
        (warning,) = health["warnings"]
        assert "Chinese" in warning and "emoji" in warning and "English" not in warning
        assert health["status"] == health["models"][0]["status"] == "ok" and "round trip" in cluster.server.log()
        assert contents(cluster.server) == ("Hello", "Hello")


@pytest.fixture
def folder(tmp_path):
    checkpoints.build("mistral", tmp_path)
    return tmp_path


def test_no_id_beyond_the_tokenizer_is_sampled(folder):
    known = 8
    words = {"<eos>": 0} | {f"t{index}": index for index in range(1, known)}
    Tokenizer(models.WordLevel(words, unk_token="<eos>")).save(str(folder / "tokenizer.json"))
    body = {"prompt": [1, 2], "max_tokens": 64, "ignore_eos": True, "return_token_ids": True}
    with harness.serve("--num-tokens", 1024, model=folder) as server:
        assert server.health()["vocab_size"] == checkpoints.VOCABULARY
        for settings in {"temperature": 0}, {"temperature": 2, "seed": 1}, {"top_k": 20, "seed": 2}:
            ids = server.post("/v1/completions", body | settings).json()["choices"][0]["token_ids"]
            assert len(ids) == 64 and max(ids) < known
        biased = server.post("/v1/completions", body | {"logit_bias": {str(known): 100}})
        assert biased.status == 400 or max(biased.json()["choices"][0]["token_ids"]) < known


def test_a_tekken_tokenizer_is_corrected_as_transformers_corrects_it(tmp_path):
    folder = tmp_path
    checkpoints.build(checkpoints.Case(checkpoints.CASES["mistral"].config | {"vocab_size": 100_001}), folder)
    rng = random.Random(1)
    words = ["iPhone", "camelCase", "NaOH", "don't", "'The'", "2048", "a/b:\n/c", "河水", " ", "\n"]
    texts = [" ".join(rng.choices(words, k=12)) for _ in range(20)]
    split = pre_tokenizers.Split(Regex(FOREIGN_PATTERN), "isolated")
    stages = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    file = json.loads(trained(stages, texts, ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"], 400).to_str())
    vocab = file["model"]["vocab"]
    vocab |= {f"#{index}": index for index in range(len(vocab), 100_001)}
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    tiny.configure(folder, transformers_version="4.50.0")

    faulty = Tokenizer.from_file(str(folder / "tokenizer.json"))
    corrected = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True)
    with harness.serve("--num-tokens", 1024, model=folder) as server:
        for text in texts:
            ours = server.post("/tokenize", {"prompt": text}).json()["tokens"]
            assert ours == corrected.encode(text) != faulty.encode(text).ids
