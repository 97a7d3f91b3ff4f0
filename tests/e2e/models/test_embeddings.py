"""`/v1/embeddings` and `/v1/rerank` against sentence-transformers, beside a model that generates."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy
import openai
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import tiny
from harness import run, serve
from mock_hub import MODEL

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Berlin has 3.5 million people.", "", "Où est la gare ? 车站在哪里 🚉", "A weir lets water spill. " * 30, "a"]
LONG = "The river rose all night, and the dam held. " * 80
QUERY = "How many people live in Berlin?"


@pytest.fixture(scope="module")
def folders():
    return {
        name: snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]) for name in (EMBEDDER, RERANKER)
    }


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    chat = tiny.write(tmp_path_factory.mktemp("models") / "chat")
    flags = [word for model in (chat, *folders.values()) for word in ("--model", model)]
    with serve(*flags, "--max-loaded-models", 1, "--moe-cpu-threads", 2, expect="ok") as server:
        yield server


def embed(server, texts, **fields):
    reply = server.post("/v1/embeddings", {"input": texts, **fields})
    assert reply.status == 200, reply.text
    return numpy.array([entry["embedding"] for entry in reply.json()["data"]])


def scores(server, documents, **fields):
    reply = server.post("/v1/rerank", {"query": QUERY, "documents": documents, **fields})
    assert reply.status == 200, reply.text
    return [it["relevance_score"] for it in sorted(reply.json()["results"], key=lambda it: it["index"])]


def test_embeddings_are_those_of_sentence_transformers(server, folders):
    reference = SentenceTransformer(folders[EMBEDDER], device="cpu")
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    reply = client.embeddings.create(model="text-embedding-3-small", input=TEXTS)
    got = numpy.array([entry.embedding for entry in reply.data])
    numpy.testing.assert_allclose(got, reference.encode(TEXTS), atol=1e-5)
    ids = reference.tokenizer(TEXTS)["input_ids"]
    assert (reply.model, reply.usage.prompt_tokens) == (EMBEDDER, sum(map(len, ids)))
    # Neither the batch nor the encoding changes a bit.
    assert (embed(server, ids * 5).astype("f4") == numpy.tile(got, (5, 1))).all()
    assert (embed(server, TEXTS[3]).astype("f4") == got[3]).all()
    numpy.testing.assert_allclose(embed(server, LONG, truncate_prompt_tokens=-1)[0], reference.encode(LONG), atol=1e-5)
    shorter = reference.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    numpy.testing.assert_allclose(embed(server, TEXTS, dimensions=64), shorter, atol=1e-5)
    assert server.post("/v1/embeddings", {"input": "[SEP]"}).json()["usage"]["prompt_tokens"] == 5


def test_scores_are_those_of_the_cross_encoder(server, folders):
    documents = [*TEXTS[2:], LONG, TEXTS[0]]
    wanted = CrossEncoder(folders[RERANKER], device="cpu").predict([(QUERY, text) for text in documents])
    numpy.testing.assert_allclose(scores(server, documents, truncate_prompt_tokens=-1), wanted, atol=1e-4)
    reply = server.post("/v1/rerank", {"model": RERANKER, "query": QUERY, "documents": TEXTS[::-1], "top_n": 1}).json()
    assert [(it["index"], it["document"]["text"]) for it in reply["results"]] == [(4, TEXTS[0])]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("embeddings", {"input": ["a", LONG]}, 400, "256 tokens, but input 1 has"),
        ("embeddings", {"input": []}, 400, "from 1 to 2048"),
        ("embeddings", {"input": [[5], [99999]]}, 400, "input 1"),
        ("embeddings", {"input": "a", "dimensions": 385}, 400, "384"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 0}, 400, "no room"),
        ("embeddings", {"input": "a", "normalize": False}, 400, "normalize"),
        ("embeddings", {"input": "a", "model": "chat"}, 400, "generates text"),
        ("embeddings", {"input": "a", "model": "other"}, 404, EMBEDDER),
        ("rerank", {"query": "a", "documents": [1]}, 400, "array of texts"),
        ("completions", {"prompt": "a", "model": RERANKER}, 400, "/v1/rerank"),
    ],
)
def test_a_bad_request_names_its_fault(server, route, body, status, words):
    reply = server.post(f"/v1/{route}", body)
    assert reply.status == status and words in reply.text, reply.text


def test_encoders_evict_nothing_and_a_killed_one_loses_no_request(server):
    wanted, _ = embed(server, TEXTS), scores(server, ["a"])
    health = server.health()
    assert [(it["task"], it["state"]) for it in health["models"]] == [
        (task, "loaded") for task in ("generate", "embed", "rerank")
    ]
    with ThreadPoolExecutor() as pool:
        [worker] = (
            process
            for process in server.children("worker")
            if "MiniLM-L6" in str(process.cmdline()) and "all-" in str(process.cmdline())
        )
        worker.suspend()
        pending = pool.submit(embed, server, TEXTS)
        server.wait_for_health(lambda health: health["models"][1]["running_requests"], "the request")
        worker.kill()
        assert (pending.result() == wanted).all()
    assert run("unload", EMBEDDER, "--url", server.url).returncode == 0 and len(server.children("worker")) == 2
    assert server.health()["workers"][0]["pid"] == health["workers"][0]["pid"] and server.health()["status"] == "ok"


def test_seeded_xlm_roberta_from_the_hub_pools_its_first_token_and_reranks(folders, hub, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 72, "num_attention_heads": 3, "intermediate_size": 100, "num_hidden_layers": 2}
    config = transformers.XLMRobertaConfig(**sizes, max_position_embeddings=258, initializer_range=0.2, num_labels=1)
    ranker = tmp_path / "ranker"
    for kind, folder in [
        (transformers.XLMRobertaModel, hub.folder),
        (transformers.XLMRobertaForSequenceClassification, ranker),
    ]:
        model = kind(config)
        for name, tensor in model.named_parameters():
            if "LayerNorm" in name or "bias" in name:
                tensor.data += 0.2 * torch.randn_like(tensor)
        model.save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(f"{folders[RERANKER]}/{name}", folder / name)
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    modules += [{"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (hub.folder / "modules.json").write_text(json.dumps(modules))
    (hub.folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 72, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (hub.folder / "1_Pooling/config.json").write_text(json.dumps(pooling))

    env = hub.variables(tmp_path / "home")
    with serve(model=MODEL, env=env, expect=None) as server:
        server.wait_for_health(lambda health: health["status"] == "ok" and not health["workers"], "the download")
        wanted = SentenceTransformer(str(hub.folder), device="cpu").encode(TEXTS)
        numpy.testing.assert_allclose(embed(server, TEXTS), wanted, atol=1e-4)
    [row] = json.loads(run("list", "--json", env=env).stdout)["models"]
    assert (row["architecture"], row["fits"], row["max_model_len"]) == ("xlm-roberta", True, 256)

    wanted = CrossEncoder(str(ranker), device="cpu").predict([(QUERY, text) for text in TEXTS[2:]])
    tensors = load_file(ranker / "model.safetensors")
    save_file(tensors | {"lora_A": tensors["classifier.dense.weight"]}, ranker / "model.safetensors")
    with serve(model=ranker, expect=None) as server:
        server.wait_for_health(lambda health: health["status"] == "ok", "the server")
        refused = server.post("/v1/rerank", {"query": QUERY, "documents": TEXTS})
        assert refused.status == 503 and "lora_A" in refused.text
        save_file(tensors, ranker / "model.safetensors")
        numpy.testing.assert_allclose(scores(server, TEXTS[2:]), wanted, atol=1e-4)
