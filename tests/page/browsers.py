"""A common interface to Chromium and Firefox.

Playwright drives Debian's Chromium. It cannot drive a stock Firefox, which lacks the WebDriver BiDi command
emulation.setMediaFeaturesOverride, so Selenium and geckodriver drive Firefox. Elements are located by XPath.
"""

from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.processes import require_executable, wait_until

VIEWPORT = {"width": 1366, "height": 768}
CHROMIUM = "chromium-headless-shell"  # the full browser's UI would double the cost of opening a tab
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-gpu",
]
SELENIUM_KEYS = {
    "Enter": Keys.ENTER,
    "Control": Keys.CONTROL,
    "Shift": Keys.SHIFT,
    "PageUp": Keys.PAGE_UP,
    "PageDown": Keys.PAGE_DOWN,
    "ArrowLeft": Keys.LEFT,
    "ArrowRight": Keys.RIGHT,
    "ArrowUp": Keys.UP,
    "ArrowDown": Keys.DOWN,
}


class Chromium:
    def __init__(self, page):
        self.page, self.open, self.run = page, page.goto, page.evaluate

    def click(self, xpath):
        self.page.locator(f"xpath={xpath}").first.click()

    def fill(self, xpath, text):
        self.page.locator(f"xpath={xpath}").fill(text)

    def upload(self, path):
        self.page.locator("#files").set_input_files(path)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def drag(self, first, *rest):
        """Drag the mouse through the given viewport coordinates. A single coordinate is a click."""
        self.page.mouse.move(*first)
        self.page.mouse.down()
        for pixel in rest:
            self.page.mouse.move(*pixel)
        self.page.mouse.up()


class Firefox:
    def __init__(self, driver):
        self.driver, self.open = driver, driver.get

    @classmethod
    @contextmanager
    def launch(cls):
        options = webdriver.FirefoxOptions()
        options.binary_location = require_executable("firefox-esr")
        options.add_argument("--headless")
        with webdriver.Firefox(options, webdriver.FirefoxService(require_executable("geckodriver"))) as driver:
            driver.set_window_size(**VIEWPORT)
            driver.set_script_timeout(120)
            yield cls(driver)

    def run(self, function, argument=None):
        return self.driver.execute_script(f"return ({function})(arguments[0])", argument)

    def click(self, xpath):
        self._find_element(xpath).click()

    def fill(self, xpath, text):
        self._find_element(xpath).send_keys(text)

    def upload(self, path):
        self._find_element("//*[@id='files']").send_keys(str(path))

    def press(self, *keys):
        actions = webdriver.ActionChains(self.driver)
        for chord in keys:
            chord_keys = [SELENIUM_KEYS.get(key, key) for key in chord.split("+")]
            for key in chord_keys:
                actions.key_down(key)
            for key in reversed(chord_keys):
                actions.key_up(key)
        actions.perform()

    def drag(self, first, *rest):
        actions = webdriver.ActionChains(self.driver, duration=0)
        mouse = actions.w3c_actions.pointer_action
        mouse.move_to_location(*map(round, first)).pointer_down()
        for pixel in rest:
            mouse.move_to_location(*map(round, pixel))
        mouse.pointer_up()
        actions.perform()

    def _find_element(self, xpath):
        return wait_until(
            lambda: [element for element in self.driver.find_elements(By.XPATH, xpath) if element.is_enabled()]
        )[0]
