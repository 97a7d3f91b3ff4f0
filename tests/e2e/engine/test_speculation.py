"""Drafts from a head and from the prompt: against transformers' MtpModel, and against the same server without them."""

import json
import random
import re
import shutil
import string
from statistics import mean

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints
import heads
import tiny
from device import ALLOWANCE, FLAGS
from harness import run, serve
from scripted import byte_tokenizer

COMMON = (*FLAGS, "--num-tokens", 4096)
TWO_DRAFTS = ("--speculation", "head", "--draft-tokens", 2)


def complete(server, prompt, count, **settings):
    body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "return_token_ids": True} | settings
    reply = server.post("/v1/completions", body)
    assert reply.status == 200, reply.text
    return reply.json()["choices"][0]["token_ids"]


def drafts(server, source):
    """How many were drafted and accepted, once the worker is idle."""
    health = server.wait_for_health(lambda health: not health["workers"][0]["active_requests"], "the worker to rest")
    counts = health["workers"][0]["work"][f"{source}_drafts"]
    return counts["drafted"], counts["accepted"]


@pytest.mark.parametrize(
    ("name", "apart"),
    [
        ("glm-air", False),
        ("deepseek-v3-fp8", False),
        ("qwen3.6-moe-fp8", False),
        ("qwen3.5-text-only", True),
        ("flash-next-fp8", False),
    ],
)
def test_draft_logprobs_match_transformers(tmp_path, name, apart):
    torch.set_num_threads(1)
    folder = tmp_path / "model"
    models = checkpoints.build(name, folder)
    head = heads.attach(models[torch.float32])
    bf16_head = heads.rounded(head, models[torch.bfloat16])
    flags = ["--speculation", "head", "--draft-tokens", 3, "--max-prefill-length", 50]
    if apart:
        save_file(heads.tensors(head), tmp_path / "head.safetensors")
        flags += ["--draft-model", tmp_path / "head.safetensors"]
    else:
        heads.store_within(folder, head)

    seeded = random.Random(3)
    first = seeded.choices(range(checkpoints.VOCABULARY), k=70)
    # The second starts from the first one's page and snapshot.
    prompts = [first, first[:64] + [7], [5]]
    with serve(*COMMON, *flags, "--log-level", "trace", "--log-format", "json", model=folder, expect="ok") as server:
        outputs = [complete(server, prompt, 9, seed=1) for prompt in prompts]
        lines = [json.loads(line) for line in server.log().splitlines() if "the head drafted" in line]

    chains = {}
    for line in lines:
        chains.setdefault(line["request_id"], {}).setdefault(line["after"], []).append(line)
    errors, noise = [], []
    for prompt, output, steps in zip(prompts, outputs, chains.values(), strict=True):
        for after, chain in steps.items():
            ids, tokens = prompt + output[:after], [line["token"] for line in chain]
            exact = heads.logprobs(models[torch.float32], head, ids, tokens)
            rough = heads.logprobs(models[torch.bfloat16], bf16_head, ids, tokens)
            errors += [abs(line["logprob"] - row[line["token"]].item()) for line, row in zip(chain, exact, strict=True)]
            noise += [(a - b).abs().mean().item() for a, b in zip(exact, rough, strict=True)]
    print(f"{len(errors)} drafts; mean error {mean(errors):.6f}; allowed {ALLOWANCE * mean(noise):.6f}")
    assert len(errors) > 30 and mean(errors) <= ALLOWANCE * mean(noise)


def walks(seeded, length):
    """Each token follows from the last but one, which a head can know only from the hidden state."""
    values = seeded.choices(range(23), k=2)
    while len(values) < length:
        values.append((5 * values[-2] + 1) % 23)
    return [value + 2 for value in values]


def train(folder):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    mixers = {"head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config = checkpoints.settings(
        "qwen3_5_text", layers, shape, mixers, linear_key_head_dim=32, linear_value_head_dim=32
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    head, seeded = heads.attach(model), random.Random(0)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.layers.parameters()], lr=5e-3)
    for _ in range(100):
        ids = torch.tensor([walks(seeded, 40) for _ in range(6)])
        states = [model.model(ids[:, :-1], use_cache=False).last_hidden_state]
        # The head learns from the model's states, and then from its own, as a deeper draft needs.
        states += [heads.states(head, ids[:, :-1], states[0][:, :-1])]
        states += [heads.states(head, ids[:, 1:-1], states[1][:, :-1])]
        scores = [model.lm_head(state).transpose(1, 2) for state in states]
        loss = sum(torch.nn.functional.cross_entropy(score, ids[:, 1 + at :]) for at, score in enumerate(scores))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    checkpoints.write_tokenizer(folder)
    heads.store_within(folder, head)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.set_num_threads(1)
    train(folder := tmp_path_factory.mktemp("trained"))
    return folder


def test_a_trained_head_is_mostly_right_and_changes_no_token(trained):
    prompts, outputs = [walks(random.Random(seed), 4) for seed in range(8)], []
    for flags in (["--speculation", "off"], TWO_DRAFTS):
        with serve(*COMMON, *flags, model=trained, expect="ok") as server:
            outputs.append([complete(server, prompt, 32, temperature=0) for prompt in prompts])
            drafted, accepted = drafts(server, "head")
    print(f"{accepted} of {drafted} drafts were accepted")
    assert outputs[0] == outputs[1] and accepted > 0.8 * drafted > 100
    assert len({token for output in outputs[0] for token in output}) > 8, "the model only repeats itself"


def test_a_large_lm_head_drafts_from_a_4_bit_copy_and_changes_no_bit(trained, tmp_path):
    folder, vocabulary = shutil.copytree(trained, tmp_path / "model"), 1 << 18
    for shard in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, vocabulary - len(tensors[name])))
        save_file(tensors, shard)
    tiny.configure(folder, vocab_size=vocabulary)
    body = {"prompt": walks(random.Random(0), 4), "max_tokens": 32, "temperature": 0, "logprobs": 2}
    replies, copies = [], []
    for flags in (["--speculation", "off"], TWO_DRAFTS):
        with serve(*COMMON, "--deterministic", *flags, model=folder, expect="ok") as server:
            replies.append(server.post("/v1/completions", body).json()["choices"])
            copies.append("q4_0" in str(server.health()["workers"][0]["kernels"]))
            drafted, accepted = drafts(server, "head")
    assert copies == [False, True] and replies[0] == replies[1] and accepted > 0.8 * drafted > 10


def spelled(trained, folder):
    """A copy with a longer context, whose tokens are bytes as a grammar needs. Those it has learned are a to w."""
    shutil.copytree(trained, folder)
    tiny.configure(folder, max_position_embeddings=4096, eos_token_id=256)
    tokenizer = json.loads(byte_tokenizer(special=["<eos>"]).to_str())
    vocabulary = tokenizer["model"]["vocab"]
    for learned, letter in zip(list(vocabulary)[2:25], string.ascii_lowercase, strict=False):
        vocabulary[learned], vocabulary[letter] = vocabulary[letter], vocabulary[learned]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_a_head_keeps_to_a_grammar_and_resumes_after_its_worker_is_killed(trained, tmp_path):
    folder = spelled(trained, tmp_path / "model")
    # The head often drafts q to w. Only a grammar that has counted each accepted token once ends at the right length.
    letters = "[a-p]{1500}"
    schema = {"name": "letters", "schema": {"type": "string", "pattern": f"^{letters}$"}}
    body = {
        "messages": [{"role": "user", "content": "abbg"}],
        "response_format": {"type": "json_schema", "json_schema": schema},
        "seed": 1,
        "max_tokens": 2000,
    }
    with serve(*COMMON, "--deterministic", "--speculation", "off", model=folder, expect="ok") as server:
        plain = server.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]
    assert re.fullmatch(letters, json.loads(plain))

    with serve(*COMMON, "--deterministic", *TWO_DRAFTS, model=folder, expect="ok") as server:
        (worker,) = server.children("worker")
        events = server.stream("/v1/chat/completions", body)
        first = [next(events) for _ in range(20)]
        worker.kill()
        assert "".join(event["choices"][0]["delta"].get("content") or "" for event in [*first, *events]) == plain
        assert server.health()["workers"][0]["pid"] != worker.pid
        drafted, accepted = drafts(server, "head")
    print(f"after the kill, {accepted} of {drafted} drafts were accepted")
    assert 0 < accepted < drafted


def test_chat_drives_the_head(trained):
    words = [f"t{token}" for token in walks(random.Random(0), 24)]
    flags = ("--model", trained, *COMMON, *TWO_DRAFTS, "--log-level", "trace")
    done = run("chat", *flags, "--temperature", 0, "--max-tokens", 20, *words[:4])
    assert done.stdout.split() == words[4:] and "the head drafted" in done.stderr


def test_bench_drives_the_head_and_shows_its_acceptance(trained):
    bench = ("bench", "4:41:1", "--rounds", 1, "--model", trained, *COMMON, *TWO_DRAFTS)
    (case,) = json.loads(run(*bench, "--json").stdout)["cases"]
    drafted, accepted = case["drafts"]["drafted"], case["drafts"]["accepted"]
    # After the first token, a step gives one of its own and those that it accepts. The last two may draft fewer.
    assert 38 <= drafted / 2 + accepted <= 40 and accepted > 0
    assert re.search(r"tokens drafted +accepted\n4:41:1 +\d+ +[\d.]+%", run(*bench).stdout)


def test_a_head_that_does_not_fit_is_refused_by_name_or_left_out_with_a_warning(tmp_path):
    other = heads.attach(checkpoints.build("qwen3.5-text-only", tmp_path / "other")[torch.float32])
    save_file(heads.tensors(other), tmp_path / "head.safetensors")
    model = checkpoints.build("qwen3.5-tied", tmp_path / "model")[torch.float32]
    with serve(
        "--draft-model", tmp_path / "head.safetensors", model=tmp_path / "model", expect="unavailable"
    ) as server:
        reason = server.health()["workers"][0]["reason"]
        assert all(word in reason for word in ("draft head", "head.safetensors", "mtp.fc.weight", "256")), reason

    own = heads.tensors(heads.attach(model))
    broken = {
        "mtp.norm.weight is missing": {name: tensor for name, tensor in own.items() if name != "mtp.norm.weight"},
        "head cannot be used: its linear weights give NaN or infinity, at or near mtp.fc.weight": own
        | {"mtp.fc.weight": own["mtp.fc.weight"] * torch.nan},
    }
    for words, tensors in broken.items():
        save_file(tensors, draft := tmp_path / "broken.safetensors")
        with serve("--draft-model", draft, model=tmp_path / "model", expect="unavailable") as server:
            (worker,) = server.health()["workers"]
            assert words in worker["reason"] and "--model" not in worker["remedy"], worker

    heads.store_within(tmp_path / "model", other)
    with serve(model=tmp_path / "model", expect="ok") as server:
        assert any("left out" in text and "mtp.fc.weight" in text for text in server.health()["workers"][0]["warnings"])
        assert len(complete(server, [5], 4)) == 4


def test_nan_that_the_self_test_misses_in_a_head_is_warned_of_and_changes_no_token(tmp_path):
    folder, draft = tmp_path / "model", tmp_path / "head.safetensors"
    tensors = heads.tensors(heads.attach(checkpoints.build("flash-next-fp8", folder)[torch.float32]))
    tensors["mtp.hyper_connection_mixer.input_mix_weight_up.weight"][3, 3] = torch.nan
    save_file(tensors, draft)
    outputs = []
    for flags, words in ((["--speculation", "off"], "no effect"), (["--draft-model", draft], "not finite")):
        with serve(*COMMON, "--deterministic", "--draft-tokens", 3, *flags, model=folder, expect="ok") as server:
            outputs.append(complete(server, [5], 100, seed=1))
            server.wait_for_health(lambda it, words=words: words in str(it["workers"][0]["warnings"]), words)
    assert outputs[0] == outputs[1]

    del tensors["mtp.fc_hidden.weight"]
    save_file(tensors, draft)
    run("inspect", folder, "--draft-model", draft).assert_mistake("mtp.fc_hidden.weight is missing")


def test_lookup_drafts_a_copy_and_keeps_to_a_grammar(smollm2):
    text = "The quick brown fox jumps over the lazy dog, and then it runs far away into the dark green forest."
    schema = {"type": "object", "properties": {"copy": {"type": "string"}}, "required": ["copy"]}
    body = {
        "messages": [{"role": "user", "content": f'Repeat this exactly: {{"copy": "{text}"}}'}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "copy", "schema": schema}},
        "temperature": 0,
        "max_tokens": 40,
    }
    replies = []
    for flags in (["--speculation", "off"], ["--draft-tokens", 5]):
        with serve(*COMMON, *flags, model=smollm2) as server:
            replies.append(server.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"])
            _, accepted = drafts(server, "lookup")
    assert replies[0] == replies[1] and text in replies[0] and accepted > 12
