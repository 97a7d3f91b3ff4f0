"""The clients of the chaos run."""

import contextlib
import http.client
import json
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import harness
import tiny

Json = dict[str, Any]


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None

    def add(self, choice: Json) -> None:
        self.tokens += choice.get("token_ids") or []
        self.text += choice["text"]
        self.finish_reason = choice["finish_reason"]


@dataclass
class Outcome:
    index: int
    start: float
    end: float = 0
    gateway: str = ""
    reply: Completion = field(default_factory=Completion)
    error: str = ""
    #: The connection ended in the middle of a reply, as opposed to a reply that says it failed.
    broken: bool = False


def make_requests(count: int, seed: int) -> list[Json]:
    """Seeded requests, half of them streamed. Some share a prefix, and some have penalties for a worker to restore."""
    chance = random.Random(seed)

    def words(count: int) -> list[int]:
        return chance.choices(range(2, tiny.VOCABULARY), k=count)

    prefixes = [[], words(64), words(150)]
    samplings: list[Json] = [{}, {"temperature": 0}, {"top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.5}]
    return [
        {
            "prompt": chance.choice(prefixes) + words(chance.randint(1, 100)),
            "max_tokens": chance.randint(16, 256),
            "seed": index,
            "stream": index % 2 == 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        | chance.choice(samplings)
        for index in range(count)
    ]


def events(response: http.client.HTTPResponse, streamed: bool) -> Iterator[Json]:
    if not streamed or response.status != 200:
        body = response.read()
        yield json.loads(body) if response.status == 200 else {"error": f"{response.status} {body!r}"}
        return
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: ") and line.endswith(b"\n"):
            yield json.loads(line.removeprefix(b"data: "))
    raise ConnectionResetError("the stream ended early")


def send(port: int, index: int, request: Json) -> Outcome:
    outcome = Outcome(index, time.monotonic())
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=harness.TIMEOUT)) as connection:
        try:
            connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
            response = connection.getresponse()
            # nginx lists every gateway that it tried.
            outcome.gateway = response.headers.get("X-Gateway", "").rpartition(" ")[2]
            for event in events(response, request["stream"]):
                if "error" in event:
                    outcome.error = str(event["error"])
                    break
                for choice in event["choices"]:
                    outcome.reply.add(choice)
        except (OSError, http.client.HTTPException) as error:
            outcome.error, outcome.broken = repr(error), not isinstance(error, TimeoutError)
    outcome.end = time.monotonic()
    return outcome


def send_all(port: int, requests: Iterator[tuple[int, Json]], clients: int, outcomes: list[Outcome]) -> list[Outcome]:
    """Sends the requests, `clients` at a time, and adds each to `outcomes` as it ends."""
    lock = threading.Lock()

    def take() -> tuple[int, Json] | None:
        with lock:
            return next(requests, None)

    def client(_: int) -> None:
        while request := take():
            outcomes.append(send(port, *request))

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return outcomes
