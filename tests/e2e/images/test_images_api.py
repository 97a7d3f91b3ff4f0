"""Images through each protocol, as files come, in the caches and across a lost worker."""

import http.server
import io
import struct
import threading
import zlib

import anthropic
import numpy
import openai
import pytest
import torch
from PIL import Image, ImageOps

import pictures
import vision
from harness import run, serve
from operations import Metrics
from pictures import saved, user

CHAT = "/v1/chat/completions"
PICTURE, OTHER = pictures.shapes(160, 96), pictures.shapes(160, 96, 1)
# 10 × 6, with the two around them.
TOKENS = 62
GREEDY = {"temperature": 0, "max_tokens": 3, "logprobs": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.set_num_threads(1)
    return vision.build("qwen3-vl", tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def server(model):
    flags = ("--served-model-name", "tiny", "--num-tokens", 4096, "--allowed-media-domains", "127.0.0.1")
    with serve(*flags, model=model.folder, expect="ok") as server:
        yield server


def ask(server, *messages, **settings):
    reply = server.post(CHAT, {"messages": messages} | GREEDY | settings)
    assert reply.status == 200, reply.text
    return reply.json()


def scores(server, *parts):
    return [entry["logprob"] for entry in ask(server, user(*parts))["choices"][0]["logprobs"]["content"]]


def refusal(server, *messages):
    reply = server.post(CHAT, {"messages": messages} | GREEDY)
    return reply.status, reply.json()["error"]["message"]


def linked(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def tiles(server, source):
    return Metrics(server.get("/metrics").text)("image_tiles_total", source=source)


def test_every_protocol_takes_images_from_users_and_tools_and_counts_them(server, model):
    gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    url, source = (
        pictures.url(PICTURE),
        {"type": "base64", "media_type": "image/png", "data": pictures.encoded(PICTURE)},
    )

    def by_chat(image):
        call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        messages = [user(*[PICTURE] * image, "Why?"), {"role": "assistant", "tool_calls": [call]}]
        messages.append(user("Here", *[OTHER] * image) | {"role": "tool", "tool_call_id": "a"})
        usage = gpt.chat.completions.create(model="tiny", messages=messages, max_tokens=1).usage
        return usage.prompt_tokens, server.post("/tokenize", {"messages": messages}).json()["count"]

    def by_responses(image):
        images = [{"type": "input_image", "image_url": url}] * image
        items = [
            {"role": "user", "content": [*images, {"type": "input_text", "text": "Why?"}]},
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": "a",
                "output": [{"type": "input_text", "text": "Here"}, *images],
            },
        ]
        usage = gpt.responses.create(model="tiny", input=items, max_output_tokens=1).usage
        return usage.input_tokens, gpt.responses.input_tokens.count(model="tiny", input=items).input_tokens

    def by_messages(image):
        images = [{"type": "image", "source": source}] * image
        result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Here"}, *images]}
        messages = [
            {"role": "user", "content": [*images, {"type": "text", "text": "Why?"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            {"role": "user", "content": [result]},
        ]
        usage = claude.messages.create(model="tiny", messages=messages, max_tokens=1).usage
        counted = claude.messages.count_tokens(model="tiny", messages=messages).input_tokens
        return usage.input_tokens + usage.cache_read_input_tokens, counted

    assert model.inputs(PICTURE, "a").input_ids.shape[1] == ask(server, user("a"))["usage"]["prompt_tokens"] + TOKENS
    for count in (by_chat, by_responses, by_messages):
        assert count(True) == (count(False)[0] + 2 * TOKENS,) * 2, count.__name__


def test_a_file_gives_what_its_upright_pixels_on_white_do(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    grey, clear = PICTURE.convert("L"), PICTURE.convert("RGBA")
    clear.putalpha(OTHER.convert("L"))
    on_white = Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB")
    sideways, palette = PICTURE.transpose(Image.Transpose.ROTATE_90), PICTURE.quantize()
    cases = {
        "rotated": (saved(sideways, exif=exif), PICTURE),
        "alpha": (saved(clear), on_white),
        "grey": (saved(grey), grey.convert("RGB")),
        "16 bits": (saved(Image.fromarray(numpy.asarray(grey, numpy.uint16) * 257)), grey.convert("RGB")),
        "WebP": (saved(sideways, "WEBP", lossless=True, exif=exif), PICTURE),
        "animated GIF": (saved(palette, "GIF", save_all=True, append_images=[OTHER]), palette.convert("RGB")),
    }
    for name, (file, plain) in cases.items():
        assert scores(server, file) == pytest.approx(scores(server, plain), abs=1e-4), name
    # JPEG decoders differ in their rounding.
    for mode, options in [("RGB", {"exif": exif}), ("RGB", {"progressive": True}), ("CMYK", {}), ("L", {})]:
        file = saved(sideways.convert(mode), "JPEG", subsampling=0, **options)
        plain = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
        assert scores(server, file)[0] == pytest.approx(scores(server, plain)[0], abs=0.03), (mode, options)


def png_header(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND"]
    framed = (struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_limits_and_faults_are_named_and_in_history_become_notes(server):
    for parts, status, words in [
        ([png_header(9000, 9000)], 400, "`messages[0].content[0]` has 9000 × 9000 pixels"),
        ([saved(PICTURE, "BMP")], 400, "is not a PNG, JPEG, WebP or GIF file"),
        ([PICTURE, saved(OTHER)[:-900]], 400, "image 2 of the request is damaged"),
        ([pictures.shapes(9, 9)] * 101, 400, "the 100 images"),
        ([saved(PICTURE) + bytes(11 << 20)] * 3, 413, "images are larger than"),
    ]:
        found = refusal(server, user(*parts))
        assert found[0] == status and words in found[1], found
    assert "is not valid base64" in refusal(server, linked("data:image/png;base64,!!!!"))[1]
    # A photo of 12 megapixels, in a body that text could not fill.
    photo = saved(pictures.shapes(4000, 3000), "JPEG") + bytes(7 << 20)
    assert server.post("/tokenize", {"messages": [user(photo)]}).status == 200
    history = [user(saved(PICTURE, "BMP")), {"role": "assistant", "content": "Hm"}, user("Well?")]
    assert "replaced by a note" in ask(server, *history)["choices"][0]["notice"]
    assert ask(server, user("<|image_pad|>", PICTURE))["usage"]["prompt_tokens"] > TOKENS + len("<|image_pad|>")


def test_pixels_are_part_of_a_prefix_and_a_repeated_image_is_not_encoded_again(server):
    def send(*parts, salt="a"):
        before = [tiles(server, source) for source in ("tower", "cache")]
        cached = ask(server, user(*parts), cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, tiles(server, "tower") - before[0], tiles(server, "cache") - before[1]

    lead, tail = "x" * 70, "y" * 90
    assert send(lead, PICTURE, tail) == (0, 1, 0)
    assert send(lead, PICTURE, tail) == (192, 0, 0)
    assert send(lead, OTHER, tail) == (64, 1, 0)
    assert send("Now this", PICTURE) == (0, 0, 1)
    assert send(lead, PICTURE, tail, salt="b") == (0, 1, 0)


def test_only_the_hosts_that_are_named_are_fetched_from(server):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = {"/moved": "/picture", "/away": f"http://localhost:{port}/secret", "/loop": "/loop"}.get(self.path)
            self.send_response(302 if target else 200 if self.path == "/picture" else 404)
            self.send_header("Location", target or "")
            self.end_headers()
            self.wfile.write(saved(PICTURE))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever).start()
        port = host.server_port
        try:
            fetched = ask(server, linked(f"http://127.0.0.1:{port}/moved"))["choices"][0]["logprobs"]["content"]
            assert [entry["logprob"] for entry in fetched] == pytest.approx(scores(server, PICTURE), abs=1e-4)
            for url, words in [
                (f"http://localhost:{port}/secret", "--allowed-media-domains"),
                (f"http://127.0.0.1@localhost:{port}/secret", "--allowed-media-domains"),
                (f"ftp://127.0.0.1:{port}/secret", "--allowed-media-domains"),
                (f"http://127.0.0.1:{port}/away", "redirects to a host"),
                (f"http://127.0.0.1:{port}/loop", "redirects too often"),
                (f"http://127.0.0.1:{port}/missing", "404"),
            ]:
                found = refusal(server, linked(url))
                assert found[0] == 400 and words in found[1], found
        finally:
            host.shutdown()
    assert "/secret" not in asked


def test_chat_sends_the_files_that_it_is_given(server, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(PICTURE))
    (tmp_path / "b.png").write_text("no picture")
    before, flags = tiles(server, "cache") + tiles(server, "tower"), ("--url", server.url, "--max-tokens", 2)
    assert run("chat", *flags, "--system", "New", "--image", tmp_path / "a.png", "Why?").returncode == 0
    assert tiles(server, "cache") + tiles(server, "tower") == before + 1
    run("chat", *flags, "--image", tmp_path / "b.png", "Why?").assert_mistake("b.png", "is not a PNG")


def test_a_reply_about_images_resumes_after_its_worker_is_lost(model):
    body = {"messages": [user(PICTURE, "and", OTHER)], "temperature": 0, "max_tokens": 900, "ignore_eos": True}
    body["return_token_ids"] = True
    with serve("--num-tokens", 4096, "--deterministic", "--speculation", "off", model=model.folder) as server:
        wanted, found = server.post(CHAT, body).json()["choices"][0]["token_ids"], []
        (worker,) = server.children("worker")
        for event in server.stream(CHAT, body):
            found += event["choices"][0].get("token_ids", [])
            if found and worker:
                worker = worker.kill()
        # Only a worker that took the request over has encoded anything.
        assert found == wanted and tiles(server, "tower") == 2


def test_a_text_model_only_refuses_images_and_plans_no_memory_for_them(server, model):
    def has_tower(server):
        return any(line["name"] == "vision tower" for line in server.health()["workers"][0]["memory_plan"])

    with serve("--num-tokens", 512, "--text-model-only", model=model.folder, expect="ok") as blind:
        assert "without a vision tower" in refusal(blind, user(PICTURE))[1]
        assert has_tower(server) and not has_tower(blind)
