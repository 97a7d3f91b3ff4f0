"""Whose prefixes a request can find: those of its own API key and `cache_salt`."""

import pytest

import tiny
from harness import serve

KEYS = ("--api-key", "alice", "--api-key", "bob")
# Prompts have 400 tokens, of which this many fill pages.
WHOLE = 384


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def server(model):
    with serve(*KEYS, "--num-tokens", 8192, model=model) as server:
        yield server


def cached(server, key, token, **fields):
    body = {"prompt": [token] * 400, "max_tokens": 1} | fields
    reply = server.post("/v1/completions", body, {"Authorization": f"Bearer {key}"})
    assert reply.status == 200, reply.text
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def totals(server, requests):
    """The workers' counts of the cache, once they have served this many requests."""

    def served(health):
        return sum((worker["cache"] or {}).get("prompt_tokens", 0) for worker in health["workers"]) == 400 * requests

    return [worker["cache"] for worker in server.wait_for_health(served, "the totals")["workers"]]


def test_only_the_same_key_with_the_same_salt_finds_a_prefix(server):
    callers = [("alice", {}), ("bob", {}), ("alice", {"cache_salt": "x"}), ("alice", {"cache_salt": "y"})]
    callers += [("bob", {"cache_salt": "x"})]
    assert [cached(server, key, 5, **salt) for key, salt in callers] == [0] * 5
    (cache,) = totals(server, 5)
    assert (cache["cached_tokens"], cache["cached_pages"]) == (0, 5 * WHOLE // 64)
    assert [cached(server, key, 5, **salt) for key, salt in callers] == [WHOLE] * 5
    totals(server, 10)

    # `cache_prompt: false` neither finds a prefix nor leaves one, but its choices share theirs.
    assert cached(server, "alice", 5, cache_prompt=False) == 0
    assert [cached(server, "alice", 6, cache_prompt=False), cached(server, "alice", 6)] == [0, 0]
    cached(server, "alice", 7, cache_prompt=False, n=3)
    assert totals(server, 16)[0]["cached_tokens"] == (5 + 2) * WHOLE


def test_requests_that_leave_no_prefix_push_out_no_other(model):
    with serve(*KEYS, "--num-tokens", 2048, model=model) as server:
        assert cached(server, "alice", 5) == 0
        assert [cached(server, "alice", 6, cache_prompt=False) for _ in range(6)] == [0] * 6
        assert totals(server, 7)[0]["cached_pages"] == WHOLE // 64
        for _ in range(6):
            cached(server, "alice", 7, cache_prompt=False, n=2)
        assert cached(server, "alice", 5) == WHOLE


def test_routing_follows_only_the_callers_own_prefix(model):
    with serve(*KEYS, "--device", "cpu,cpu", "--num-tokens", 2048, model=model) as server:
        assert cached(server, "alice", 5) == 0
        totals(server, 1)
        assert cached(server, "bob", 5) == 0
        assert [cache["prompt_tokens"] for cache in totals(server, 2)] == [400, 400]
        assert [cached(server, key, 5) for key in ("bob", "bob", "alice", "alice")] == [WHOLE] * 4


def test_keys_that_share_the_cache_are_still_set_apart_by_a_salt(model):
    with serve(*KEYS, "--share-prefix-cache", "--num-tokens", 2048, model=model) as server:
        assert [cached(server, key, 5) for key in ("alice", "bob")] == [0, WHOLE]
        assert [cached(server, key, 5, cache_salt="x") for key in ("alice", "bob")] == [0, WHOLE]
        assert cached(server, "bob", 5, cache_prompt=False) == 0
