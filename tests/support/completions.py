"""Greedy completions and their log-probabilities, from a server whose model is named "tiny"."""

NEW_TOKENS = 16


def complete(server, **body):
    reply = server.post("/v1/completions", {"model": "tiny", "temperature": 0, "logprobs": 1} | body)
    assert reply.status == 200, reply.text
    return reply.json()["choices"][0]


def generate(server, prompt):
    """The prompt with its greedy continuation, and the log-probabilities of the continuation."""
    choice = complete(server, prompt=prompt, max_tokens=NEW_TOKENS, ignore_eos=True, return_token_ids=True)
    assert len(choice["token_ids"]) == NEW_TOKENS
    return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]


def echo(server, ids):
    return complete(server, prompt=ids, max_tokens=1, echo=True)["logprobs"]["token_logprobs"][1 : len(ids)]


def distances(found, expected):
    return [abs(a - b) for a, b in zip(found, expected.tolist(), strict=True)]
