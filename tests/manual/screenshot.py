"""Takes docs/console.png from a real server. The arguments are flags for `spillway serve`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

import browser
import harness

QUESTIONS = (
    "In three short bullet points with bold headings, what is a mixture-of-experts model?",
    "Write a tiny Python function that returns the k largest scores. Code only, no comments.",
)

if __name__ == "__main__":
    with (
        harness.serve("--sampling-defaults", "none", *sys.argv[1:]) as server,
        browser.chromium() as chromium,
        browser.console(chromium, server, viewport={"width": 1280, "height": 860}) as page,
    ):
        for question in QUESTIONS:
            browser.ask(page, question)
        page.screenshot(path=harness.ROOT / "docs/console.png")
