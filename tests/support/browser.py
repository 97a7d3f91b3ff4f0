"""Drives the console in headless Chromium."""

import contextlib
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import Browser, Dialog, Locator, Page, expect, sync_playwright

import harness
import programs

# Milliseconds. Only a failing test waits this long.
TIMEOUT = 1000 * harness.TIMEOUT
expect.set_options(timeout=TIMEOUT)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=programs.find("chromium"), args=["--disable-gpu"])


@contextlib.contextmanager
def console(browser: Browser, server: harness.Server, **options: Any) -> Iterator[Page]:
    """Opens the console, and checks afterwards that no script failed, broke the policy or called another host."""
    faults: list[object] = []

    def dismiss(dialog: Dialog) -> None:
        faults.append(dialog)
        dialog.dismiss()

    options.setdefault("viewport", {"width": 1280, "height": 800})
    with browser.new_context(**options) as context:
        context.set_default_timeout(TIMEOUT)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", dismiss)
        page.on("console", lambda line: faults.append(line.text) if "Content Security Policy" in line.text else None)
        page.on("request", lambda call: None if call.url.startswith(f"{server.url}/") else faults.append(call.url))
        page.goto(server.url)
        yield page
    assert not faults, faults


def send(page: Page, question: str) -> Locator:
    """Sends a message, and returns its exchange."""
    earlier = page.locator(".exchange").count()
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
    return page.locator(".exchange").nth(earlier)


def ask(page: Page, question: str) -> Locator:
    """The same, once the reply has ended."""
    exchange = send(page, question)
    expect(exchange).to_have_attribute("aria-busy", "false")
    return exchange


def overflows(page: Page) -> bool:
    """Whether the page or one of its panes scrolls sideways."""
    panes = page.locator("html, #log, #server")
    return panes.evaluate_all("panes => panes.some(pane => pane.scrollWidth > pane.clientWidth)")
