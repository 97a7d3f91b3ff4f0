"""A real model, through the official clients."""

import http.client
import json
import math
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pydantic
import pytest

import harness

MODEL = harness.SMOLLM2
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5,"

# The client marks its method for /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat(client, **settings):
    return client.chat.completions.create(**{"model": MODEL, "messages": QUESTION, "temperature": 0} | settings)


def complete(client, **settings):
    usual = {"model": MODEL, "prompt": COUNTING, "temperature": 0, "max_tokens": 12}
    return client.completions.create(**usual | settings)


def active_requests(health):
    return sum(worker["active_requests"] for worker in health["workers"])


def test_models(client):
    (model,) = client.models.list()
    assert model.id == MODEL and 0 < model.max_model_len <= 8192
    assert client.models.retrieve(MODEL) == model


def test_chat_streamed_and_whole(client):
    reply = chat(client)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content and "<|" not in choice.message.content
    assert (reply.object, choice.message.role, choice.finish_reason) == ("chat.completion", "assistant", "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens

    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {(last.id, "chat.completion.chunk", None)}
    assert (last.choices, last.usage) == ([], reply.usage)


def test_the_clients_stream_helper_assembles_text_parts_and_logprobs(client):
    parts = [{"type": "text", "text": "What is the capital"}, {"type": "text", "text": " of France?"}]
    settings = {"temperature": 0, "max_completion_tokens": 4, "logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(model=MODEL, messages=[{"role": "user", "content": parts}], **settings) as s:
        streamed = s.until_done().current_completion_snapshot.choices[0]
    whole = chat(client, **settings).choices[0]
    assert (streamed.message.content, streamed.finish_reason) == (whole.message.content, "length")
    assert streamed.logprobs.model_dump() == whole.logprobs.model_dump()


class Verdict(pydantic.BaseModel):
    in_europe: bool


def test_the_protocols_agree_and_each_client_parses_its_own_format(server, client):
    # Longer than a page of the cache.
    messages = [{"role": "system", "content": "You answer questions about geography. " * 10}, *QUESTION]
    greedy = {"model": MODEL, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as other:
        message = other.messages.create(**greedy, messages=messages, max_tokens=7)
        response = client.responses.create(**greedy, input=messages, max_output_tokens=7)
        text = chat(client, messages=messages, max_tokens=7).choices[0].message.content
        assert message.content[0].text == response.output_text == text and "Paris" in text
        assert response.usage.input_tokens_details.cached_tokens > 0

        message = other.messages.parse(**greedy, messages=messages, max_tokens=40, output_format=Verdict)
        response = client.responses.parse(**greedy, input=messages, max_output_tokens=40, text_format=Verdict)
        reply = client.chat.completions.parse(**greedy, messages=messages, max_tokens=40, response_format=Verdict)
    verdicts = message.parsed_output, response.output_parsed, reply.choices[0].message.parsed
    assert all(isinstance(verdict, Verdict) for verdict in verdicts)


def test_completions_streamed_and_whole(client):
    reply = complete(client, extra_body={"return_token_ids": True})
    (choice,) = reply.choices
    assert choice.text.startswith(" 6, 7, 8,") and choice.finish_reason == "length"
    assert len(choice.token_ids) == reply.usage.completion_tokens == 12
    chunks = [chunk.choices[0] for chunk in complete(client, stream=True, extra_body={"return_token_ids": True})]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [token for chunk in chunks for token in chunk.token_ids] == choice.token_ids


def test_seeds(client):
    def story(**settings):
        return complete(client, prompt="Once upon a", temperature=1.5, **settings).choices[0].text

    assert story(seed=7) == story(seed=7) != story(seed=-7) == story(seed=-7)
    assert story() != story()


@pytest.mark.parametrize("restriction", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"temperature": 1e-40}])
def test_the_most_restricted_sampling_is_greedy(client, restriction):
    sampled = complete(client, prompt="Once upon a", temperature=2, extra_body=restriction)
    assert sampled.choices[0].text == complete(client, prompt="Once upon a").choices[0].text


@pytest.mark.parametrize(
    ("stop", "text", "finish"),
    [
        ("7, 8", " 6, ", "stop"),
        (["9", ", 8"], " 6, 7", "stop"),
        (" ", "", "stop"),
        ("9, never", " 6, 7, 8, 9,", "length"),
    ],
)
def test_stop_strings_span_tokens(client, stop, text, finish):
    whole = complete(client, stop=stop).choices[0]
    chunks = [chunk.choices[0] for chunk in complete(client, stop=stop, stream=True)]
    assert (whole.text, whole.finish_reason) == (text, finish)
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text, finish)


def test_ignore_eos_runs_to_the_limit(client):
    limit = chat(client).usage.completion_tokens + 3
    reply = chat(client, max_tokens=limit, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (limit, "length")


def test_chat_logprobs(client):
    choice = chat(client, max_tokens=5, logprobs=True, top_logprobs=20).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 20 and top == sorted(top, reverse=True) and 0.5 < sum(map(math.exp, top)) < 1.001
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, top[0])


def test_echo_scores_a_prompt_as_it_was_generated(client):
    generated = complete(client, logprobs=2).choices[0]
    text = COUNTING + generated.text
    reply = complete(client, prompt=text, echo=True, logprobs=2, max_tokens=0)
    scores = reply.choices[0].logprobs
    assert (reply.choices[0].text, "".join(scores.tokens), reply.usage.completion_tokens) == (text, text, 0)
    assert all(text.startswith(token, at) for token, at in zip(scores.tokens, scores.text_offset, strict=True))
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[-12:] == pytest.approx(generated.logprobs.token_logprobs, abs=0.05)

    whole = complete(client, echo=True, logprobs=2).choices[0]
    chunks = [chunk.choices[0] for chunk in complete(client, echo=True, logprobs=2, stream=True)]
    assert whole.text == "".join(chunk.text for chunk in chunks) == text
    assert whole.logprobs.text_offset == scores.text_offset
    assert [score for chunk in chunks for score in chunk.logprobs.token_logprobs] == whole.logprobs.token_logprobs


@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_one_token_prompt_can_be_echoed_alone(client, logprobs):
    choice = complete(client, prompt="Hello", echo=True, logprobs=logprobs, max_tokens=0).choices[0]
    assert (choice.text, choice.finish_reason) == ("Hello", "length")


def test_concurrent_streams_stay_apart(client):
    def count_from(n):
        chunks = complete(client, prompt=", ".join(map(str, range(n, n + 5))) + ",", max_tokens=3, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    starts = range(11, 91, 10)
    with ThreadPoolExecutor(len(starts)) as pool:
        assert list(pool.map(count_from, starts)) == [f" {n + 5}" for n in starts]


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_cancels(server, stream):
    server.wait_for_health(lambda health: active_requests(health) == 0, "an idle worker")
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    body = {"prompt": COUNTING, "ignore_eos": True, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(body))
    server.wait_for_health(lambda health: active_requests(health) == 1, "the request to run")
    connection.close()
    # Left to run, the request would take minutes to fill the context.
    harness.wait_until(lambda: active_requests(server.health()) == 0, "the request to be dropped", 20)
