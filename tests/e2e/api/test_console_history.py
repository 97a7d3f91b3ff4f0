"""The console loses nothing that was written, and loads and unloads models."""

import json
import re

import pytest
from playwright.sync_api import expect

import browser
import harness
import scripted
import tiny
from browser import ask, send


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture(scope="module")
def cluster():
    with scripted.cluster() as running:
        yield running


@pytest.fixture
def page(chromium, cluster):
    with browser.console(chromium, cluster.server) as page:
        yield page


def click(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def titles(page):
    return page.locator("#conversations .title")


def said(cluster):
    return re.findall(r"\n(.+)<\|im_end", cluster.worker.last_prompt)


def converse(page, cluster, *questions):
    for question in questions:
        cluster.worker.say(question.lower())
        expect(ask(page, question).locator(".answer")).to_have_text(question.lower())


def another_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def test_conversations_are_listed_searched_renamed_exported_and_deleted(page, cluster):
    converse(page, cluster, "One <b>", "Two")
    page.get_by_label("Message").fill("Unsent")
    page.reload()
    expect(page.locator(".question")).to_have_text(["One <b>", "Two"])
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    click(page, "New chat")
    converse(page, cluster, "Three")
    assert said(cluster) == ["Three"]

    tab = another_tab(page)
    page.close()
    expect(titles(tab)).to_have_text(["Three", "One <b>"])
    tab.get_by_label("Search").fill("two")
    expect(titles(tab)).to_have_text(["One <b>"])
    titles(tab).click()
    tab.get_by_label("Search").fill("")
    expect(tab.get_by_label("Message")).to_have_value("Unsent")
    click(tab, "Rename")
    tab.keyboard.type("Counting\n")
    expect(titles(tab)).to_have_text(["Three", "Counting"])
    with tab.expect_download() as download:
        click(tab, "Export")
    turns = "## User\n\nOne <b>\n\n## Assistant\n\none <b>\n\n## User\n\nTwo\n\n## Assistant\n\ntwo\n"
    assert (download.value.suggested_filename, download.value.path().read_text()) == (
        "Counting.md",
        f"# Counting\n\n{turns}",
    )

    click(tab, "Delete")
    expect(titles(tab)).to_have_text(["Three"])
    click(tab, "Undo")
    expect(tab.locator(".question")).to_have_text(["One <b>", "Two"])
    with tab.expect_download() as download:
        click(tab, "Export all")
    exported = json.loads(download.value.path().read_text())
    assert [(it["version"], it["title"], len(it["turns"])) for it in exported] == [(1, "Three", 1), (1, "Counting", 2)]


def test_trying_again_and_editing_keep_what_was_there(page, cluster):
    converse(page, cluster, "One", "Two")
    last = page.locator(".exchange").last
    cluster.worker.say("", failure="it broke")
    click(last, "Try again")
    expect(last.locator(".note.bad")).to_contain_text("it broke")
    expect(last.locator(".answer")).to_have_text("two")
    cluster.worker.say("again")
    click(last, "Try again")
    expect(last.locator(".answer")).to_have_text("again")
    click(last, "Answer 2 of 2")
    expect(last.locator(".answer")).to_have_text("two")

    expect(ask(page, "x" * 100_000).locator(".note.bad")).to_contain_text("Leave out earlier turns")
    click(page.locator(".exchange").first, "Leave out")
    cluster.worker.say("three")
    click(last, "Edit")
    page.get_by_label("Question").fill("Three")
    page.keyboard.press("Enter")
    expect(last.locator(".answer")).to_have_text("three")
    assert said(cluster) == ["Two", "two", "Three"]

    click(page.locator(".exchange").first, "Put back")
    expect(last).to_have_attribute("aria-busy", "false")
    cluster.worker.say("other")
    click(page.locator(".exchange").nth(1), "Edit")
    page.get_by_label("Question").fill("Other")
    click(page, "Ask")
    expect(page.locator(".answer")).to_have_text(["one", "other"])
    expect(titles(page)).to_have_text(["One (edited)", "One"])
    titles(page).last.click()
    expect(page.locator(".answer")).to_have_text(["one", "two", "three"])


def test_what_the_first_release_stored_opens_and_tabs_overwrite_nothing(page, cluster):
    page.evaluate("""() => {
        localStorage["spillway.settings"] = '{"system":"Old.","temperature":"0.25","top_p":"","reasoning_effort":""}';
        sessionStorage["spillway.conversation"] = '[{"reasoning":"","answer":"*a*","figures":"","question":"Q"}]';
    }""")
    page.reload()
    expect(page.locator(".answer em")).to_have_text("a")
    tab = another_tab(page)
    for each in (page, tab):
        click(each, "Settings")
    page.get_by_label("System prompt").fill("Mine.")
    tab.get_by_label("Top k").fill("7")
    assert tab.evaluate("""JSON.parse(localStorage["spillway.settings"]).system""") == "Mine."
    tab.get_by_label("System prompt").fill("Theirs.")
    page.reload()
    expect(page.locator(".question")).to_have_text(["Q"])
    converse(page, cluster, "One")
    sampling = cluster.worker.last.sampling
    assert (said(cluster), sampling.temperature, sampling.top_k) == (["Mine.", "Q", "*a*", "One"], 0.25, 7)

    titles(tab).click()
    converse(page, cluster, "Two")
    expect(tab.locator(".answer")).to_have_text(["a", "one", "two"])
    clash = """async () => {
        const store = await import("/console/store.js");
        const [[first], [second]] = [await store.all(), await store.all()];
        for (const [copy, title] of [[first, "First"], [second, "Second"]]) await store.save({ ...copy, title });
        return (await store.all()).map(({ title }) => title).sort();
    }"""
    assert tab.evaluate(clash) == ["First", "Second"]


def test_a_reply_survives_a_double_click_and_a_reload_and_is_copied_as_it_streams(page, cluster):
    field = page.get_by_label("Message")
    field.fill("你好")
    field.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    expect(field).to_have_value("你好")

    # As over plain HTTP from another machine.
    page.evaluate("""() => {
        delete Navigator.prototype.clipboard;
        addEventListener("copy", (event) => (window.copied = event.clipboardData.getData("text/plain")));
    }""")
    script = cluster.worker.say("```\nfirst\nsecond", hold_at=9)
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("pre")).to_have_text("first")
    page.locator(".code button").hover()
    page.mouse.down()
    script.release.set()
    expect(page.locator("pre")).to_have_text("first\nsecond")
    page.mouse.up()
    expect(page.locator(".code button")).to_have_text("Copied")
    assert page.evaluate("window.copied") == "first\nsecond"

    expect(page.locator(".exchange")).to_have_attribute("aria-busy", "false")
    cluster.worker.say("Half of it", hold_at=4)
    send(page, "Long")
    saved = """async () => JSON.stringify(await (await import("/console/store.js")).all()).includes("Half")"""
    harness.wait_until(lambda: page.evaluate(saved), "the reply to be saved")
    page.reload()
    expect(page.locator(".exchange").last).to_contain_text(re.compile("Half.*The page was closed"))


def test_models_are_switched_and_unloaded_and_a_death_leaves_a_trace(chromium, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[-1].content }}")
    first, second, third = (tiny.write(tmp_path / name) for name in ("first", "second", "third"))
    flags = ("--chat-template", tmp_path / "t.jinja", "--max-output-tokens", 4, "--max-loaded-models", 1)
    with (
        harness.serve("--model", second, *flags, model=first) as server,
        browser.console(chromium, server) as page,
    ):
        picker, states = page.get_by_label("Model", exact=True), page.locator("#models .badge")
        expect(states).to_have_text(["loaded", "unloaded"])
        picker.select_option("second")
        expect(ask(page, "t5").locator(".figures")).to_contain_text("second")
        expect(states).to_have_text(["unloaded", "loaded"])
        server.children("worker")[0].kill()
        expect(page.locator(".worker")).to_contain_text(re.compile("Restarted once.*SIGKILL"))
        click(page, "Unload second")
        expect(page.locator(".worker")).to_have_count(0)
        click(page, "Load first")
        expect(states).to_have_text(["loaded", "unloaded"])
        expect(picker).to_have_value("first")

        page.set_viewport_size({"width": 360, "height": 700})
        for pane in ("History", "Server", "Chat"):
            click(page.locator("nav"), pane)
            expect(page.locator("main > :visible")).to_have_attribute("aria-label", pane)
            assert not browser.overflows(page)

        server.stop()
        with harness.Process("serve", "--port", server.port, "--device", "cpu", "--model", third):
            expect(picker.locator("option")).to_have_text(["third"])
