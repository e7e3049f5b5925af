import pytest
from playwright.sync_api import expect, sync_playwright

from tests.page.browsers import CHROMIUM, CHROMIUM_ARGUMENTS, VIEWPORT
from tests.processes import require_executable

TIMEOUT_MS = 90_000
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="package")
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_executable(CHROMIUM), args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def open_tab(chromium):
    """A tab factory. The test fails on an uncaught exception, a CSP violation, or a request to a non-loopback host."""
    context, violations = chromium.new_context(viewport=VIEWPORT), []
    context.set_default_timeout(TIMEOUT_MS)
    context.on("weberror", lambda error: violations.append(error.error))
    context.on(
        "console",
        lambda message: (
            message.type == "error"
            and "Failed to load resource" not in message.text
            and violations.append(message.text)
        ),
    )
    context.on(
        "request",
        lambda request: (
            "//127.0.0.1:" in request.url or request.url.startswith("data:") or violations.append(request.url)
        ),
    )
    yield context.new_page
    context.close()
    assert violations == []


@pytest.fixture
def page(open_tab):
    return open_tab()
