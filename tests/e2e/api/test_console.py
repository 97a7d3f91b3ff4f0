"""The web console in Chromium, against a scripted worker."""

import itertools
import re

import pytest
from playwright.sync_api import expect

import browser
import harness
import scripted
from browser import ask, send
from scripted import pb

METADATA = scripted.model_metadata(
    scripted.byte_tokenizer(added=["<think>", "</think>"]), "{# <think> </think> #}" + scripted.TEMPLATE
)
# Nothing here names a host but the test's own server.
HOSTILE = """<img src=/hit onerror=alert(1)><script>alert(2)</script>"'><style>*{display:none}</style>"""
MARKDOWN = {
    "# Title": "<h3>Title</h3>",
    "**a** *b* ***c*** ~~d~~": "<p><strong>a</strong> <em>b</em> <em><strong>c</strong></em> <del>d</del></p>",
    "**a *b***": "<p><strong>a <em>b</em></strong></p>",
    r"a_b_c 2*3*4 \*d\* **open": "<p>a_b_c 2*3*4 *d* **open</p>",
    "`<b>*x*` ``a`b``": "<p><code>&lt;b&gt;*x*</code> <code>a`b</code></p>",
    "**中文**，你好\n👩‍💻": "<p><strong>中文</strong>，你好<br>👩‍💻</p>",
    "- a\n  - b\n- c": "<ul><li>a<ul><li>b</li></ul></li><li>c</li></ul>",
    "3. a\n\n4. b": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol>',
    "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
    "a|b\n-|-\n1|2\\|3": '<div class="table"><table><tr><th>a</th><th>b</th></tr>'
    "<tr><td>1</td><td>2|3</td></tr></table></div>",
    **{text: f"<p>{text}</p>" for text in ("x**2 + y**2", "A*b*c", "$$a*b$$", r"\(x\)", r"C:\Users\me\.cache")},
    "a\n\n    if b:\n        *c*": '<p>a</p><div class="code"><header><span></span><button class="plain">Copy</button>'
    "</header><pre><code>if b:\n    *c*</code></pre></div>",
}
# The HTML of a text that is rendered whole, and of one that arrives bit by bit.
RENDER = """async (text) => {
    const { Markdown } = await import("/console/markdown.js");
    const [whole, streamed] = [new Markdown("div"), new Markdown("div")];
    await whole.show(text);
    const pause = setTimeout;
    window.setTimeout = (resume, delay) => pause(resume, delay < 100 ? 0 : delay);
    const step = text.length > 999 ? text.length : text.length > 99 ? 5 : 1;
    for (let end = step; end < text.length + step; end += step) await streamed.show(text.slice(0, end), true);
    window.setTimeout = pause;
    return [whole, streamed].map(({ node }) => node.innerHTML.replaceAll(' dir="auto"', ""));
}"""


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture(scope="module")
def cluster():
    with scripted.cluster(METADATA) as running:
        yield running


@pytest.fixture
def page(chromium, cluster):
    with browser.console(chromium, cluster.server) as page:
        expect(page.get_by_label("Model", exact=True)).to_have_value("scripted")
        yield page


def test_a_reply_streams_with_its_reasoning_folded_and_can_be_stopped(page, cluster):
    script = cluster.worker.say("<think>Let me see.</think>It is:\n```py\nprint(1)\n```", hold_at=12, pause=0.001)
    exchange = send(page, "Question")
    expect(exchange.get_by_text("Let me see.")).to_be_visible()
    script.release.set()
    expect(exchange.locator(".figures")).to_contain_text(re.compile(r"tok/s · 39 tokens \(13 reasoning\)"))
    expect(exchange.locator("pre")).to_have_text("print(1)")
    expect(exchange.get_by_text("Let me see.")).to_be_hidden()
    exchange.locator("summary").press("Enter")
    expect(exchange.get_by_text("Let me see.")).to_be_visible()

    cluster.worker.say("Half of it", hold_at=4)
    exchange = send(page, "Second")
    expect(exchange.locator(".answer")).to_have_text("Half")
    page.keyboard.press("Escape")
    expect(exchange.locator(".note")).to_have_text("Stopped.")
    harness.wait_until(lambda: cluster.worker.last in cluster.worker.cancelled, "the request to be cancelled")
    assert re.search(r"Question.*It is:.*Second", cluster.worker.last_prompt, re.S)
    page.reload()
    expect(page.locator(".question")).to_have_text(["Question", "Second"])
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".exchange")).to_have_count(0)


def test_settings_reach_the_worker_and_an_empty_reply_says_why(page, cluster):
    page.get_by_role("button", name="Settings").press("Enter")
    page.keyboard.type("Be brief.")
    page.keyboard.press("Tab")
    page.keyboard.type("0.25")
    page.get_by_label("Output limit").fill("5")
    cluster.worker.say("<think>On and on")
    expect(ask(page, "One").locator(".note")).to_contain_text("reasoning")
    assert (cluster.worker.last.sampling.temperature, cluster.worker.last.max_tokens) == (0.25, 5)
    cluster.worker.say("")
    expect(ask(page, "Two").locator(".note.warn")).not_to_be_empty()
    cluster.worker.say("", failure=HOSTILE)
    expect(ask(page, "Three").locator(".note.bad")).to_contain_text(HOSTILE)
    cluster.worker.say("Fine")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".answer").nth(2)).to_have_text("Fine")
    assert re.findall(r"\n(.+)<\|im_end", cluster.worker.last_prompt) == ["Be brief.", "Three"]


def test_markdown_is_the_same_whole_and_streamed_and_survives_floods(page):
    for text, html in MARKDOWN.items():
        assert page.evaluate(RENDER, text) == [html, html]
    assert page.evaluate(RENDER, "\n\n".join(MARKDOWN)) == ["".join(MARKDOWN.values())] * 2
    for unit in (">", "- ", "*a ", "[", "[a](", "`a", "|", " ", "_a* ", "~"):
        assert "end" in page.evaluate(RENDER, unit * 30_000 + "\nend")[0], unit


def test_hostile_output_stays_text_even_on_a_narrow_screen(page, cluster):
    page.set_viewport_size({"width": 360, "height": 700})
    own = cluster.server.url
    links = f'[a](javascript:alert(3)) [b](data:text/html,x) ![c]({own}/hit) [d]({own}/"onclick=alert(4))'
    links += f" 见{own}。然后@zzz"
    code = f'```"><script>\n{"x" * 500}\n```'
    cluster.worker.say(f"<think>{HOSTILE}</think>{HOSTILE}\n\n{links}\n\n{'y' * 500}\n{code}", tokens_per_report=50)
    exchange = ask(page, HOSTILE)
    for part in (".question", ".reasoning", ".answer"):
        expect(exchange.locator(part)).to_contain_text(HOSTILE)
    expect(exchange.locator("img, script, style, [onclick], [onerror]")).to_have_count(0)
    targets = exchange.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert targets == [f"{own}/hit", f"{own}/%22onclick=alert(4)", f"{own}/"] and not browser.overflows(page)
    assert "Trusted" in page.evaluate("() => { try { document.body.innerHTML = 'x' } catch (e) { return e.message } }")
    page.get_by_role("button", name="Server").press("Enter")
    expect(page.locator(".worker")).to_be_visible()
    expect(exchange).to_be_hidden()
    assert not browser.overflows(page)


def test_the_key_is_asked_for_and_workers_are_shown_from_loading_to_serving(chromium):
    loading = {"health": pb.HEALTH_LOADING, "progress": {"stage": HOSTILE, "done": 1, "total": 4}}
    with (
        scripted.cluster(gateway=["--api-key", "sesame"], id=HOSTILE, device="cuda:0", **loading) as cluster,
        browser.console(chromium, cluster.server, color_scheme="dark") as page,
    ):
        policy = cluster.server.get("/", {"Authorization": None}).headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        expect(page.get_by_role("dialog")).to_be_visible()
        page.keyboard.type("wrong 鍵\n")
        expect(page.get_by_text("refused that key")).to_be_visible()
        page.keyboard.type("sesame\n")
        expect(page.locator(".loading")).to_have_text(f"{HOSTILE} · {HOSTILE} · 25%")

        cluster.worker.set_status(
            health=pb.HEALTH_DEGRADED,
            progress=None,
            reason=f"why {HOSTILE}",
            remedy=f"cure {HOSTILE}",
            warnings=[f"mind {HOSTILE}"],
            kernels=[{"op": "norm", "chosen": "plain", "rejected": [{"name": "fast", "reason": f"failed {HOSTILE}"}]}],
            memory_plan=[{"name": HOSTILE, "place": "cuda:0", "bytes": 3 << 29, "detail": "x" * 300}],
        )
        panel = page.locator(".worker")
        for text in (*(f"{word} {HOSTILE}" for word in ("why", "cure", "mind", "failed")), "1 fallback"):
            expect(panel.get_by_text(text)).to_be_visible()
        expect(panel.locator(".plan")).to_contain_text(f"{HOSTILE}1.50 GiB")
        assert page.locator("body :is(img, script, style)").count() == 1 and not browser.overflows(page)

        steps = itertools.count(1)

        def plotted():
            n = next(steps)
            residency = {"layers": 2, "experts_per_layer": 5, "resident": bytes([0b0100_0001, 0b10])}
            work = {"decode": {"tokens": 100 * n}, "head_drafts": {"drafted": 10 * n, "accepted": 6 * n}}
            cluster.worker.report(experts={"hits": 3 * n, "pulls": n}, work=work, residency=residency)
            decode, _, hits, _, _, head = page.locator(".plot b").all_inner_texts()
            return re.match("[1-9].* tok/s", decode) and (hits, head) == ("75%", "60%")

        harness.wait_until(plotted, "the plots", 60)
        expect(panel).to_contain_text("3 of 10 (30%)")
        panel.locator("canvas").press("ArrowDown")
        expect(panel.locator(".readout")).to_have_text("Layer 1, expert 0: on the host")
        page.keyboard.press("ArrowRight")
        expect(panel.locator(".readout")).to_have_text("Layer 1, expert 1: in VRAM")
        inked = """canvas => [...Array(10).keys()].filter(cell => canvas.getContext("2d").getImageData(
            (cell % 5 + 0.5) * canvas.width / 5, (Math.floor(cell / 5) + 0.5) * canvas.height / 2, 1, 1
        ).data[3] > 99)"""
        assert panel.locator("canvas").evaluate(inked) == [0, 6, 9]

        other = cluster.add_worker(scripted.model_metadata(name="second"), reads={"experts": 8})
        expect(panel.get_by_text("this worker runs on the CPU")).to_be_visible()
        page.get_by_label("Model", exact=True).select_option("second")
        other.say("From the second")
        expect(ask(page, "Who?").locator(".answer")).to_have_text("From the second")
        cluster.server.stop()
        expect(page.locator("#status")).to_have_text("unreachable")


def test_a_group_is_shown_with_its_stages_and_the_one_that_it_lacks(chromium):
    first = {"group": HOSTILE, "index": 0, "count": 2, "end_layer": 24}
    with scripted.cluster() as cluster, browser.console(chromium, cluster.server) as page:
        expect(page.locator(".worker")).to_be_visible()
        expect(page.locator("#groups")).to_be_hidden()
        cluster.enter_context(scripted.Worker(cluster.address, id="left", device="cuda:0", stage=first))
        group = page.locator(".group")
        expect(group.locator("li")).to_have_text(["Stage 1leftcuda:0 · layers 0 to 23", "Stage 2missing"])
        expect(group).to_contain_text(f"stage 2 of 2 of {HOSTILE} is missing")
        cluster.add_worker(id="right", stage=first | {"index": 1, "first_layer": 24, "end_layer": 40})
        expect(group.locator(".badge")).to_have_text("ok")
        expect(group.locator("li").last).to_contain_text("layers 24 to 39")
        assert not browser.overflows(page)
