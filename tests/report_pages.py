"""Opens a report in Chromium, and checks the layout that both reports share."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

PHONE_VIEWPORT = {"width": 390, "height": 844}
LAPTOP_VIEWPORT = {"width": 1280, "height": 650}


@contextmanager
def open_report(path):
    """Yield the page. Fail if it logs an error, such as a blocked script, or requests another resource."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("PREFSMITH_NEEDS_BROWSER") else pytest.skip)("chromium is not on PATH")
    errors, urls = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport=LAPTOP_VIEWPORT, offline=True)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(path.as_uri())
        yield page
    assert not errors and len(urls) == 1


def check_phone_layout(page):
    """Assert that the page does not scroll sideways in a wide font, and that no row name is squeezed."""
    page.set_viewport_size(PHONE_VIEWPORT)
    page.evaluate("document.body.style.fontFamily = 'DejaVu Sans'")
    page.eval_on_selector_all("details", "elements => elements.forEach(element => element.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    assert (
        min(page.eval_on_selector_all(".table tbody th", "cells => cells.map(cell => cell.offsetWidth)"))
        > 100
    )
