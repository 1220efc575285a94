"""Headless Chromium, through the few WebDriver calls that the tests need."""

import base64
import contextlib
import os
import re
import subprocess

import requests

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, url, chromium):
        self._url = f"{url}/session"
        self._http = requests.Session()
        self._http.trust_env = False  # No proxy.
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        options = {"binary": chromium, "args": _FLAGS + ["--no-sandbox"] * is_root}
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}}
        self._url += "/" + self._call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def open(self, page, width=1200, height=900, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._devtools("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._devtools("Emulation.setEmulatedMedia", features=features)
        self._call("/url", url=page.as_uri())

    def evaluate(self, expression):
        """`all(selector)` gives an array of elements, and a promise is waited for."""
        script = f"const all = (s) => [...document.querySelectorAll(s)]; return {expression}"
        return self._call("/execute/sync", script=script, args=[])

    def texts(self, selector):
        return self.evaluate(f"all({selector!r}).map((each) => each.textContent.trim())")

    def click(self, selector):
        (element,) = self._call("/element", using="css selector", value=selector).values()
        self._call(f"/element/{element}/click")

    def complaints(self):
        """What the console got since the last call, such as violations of the policy."""
        return [entry["message"] for entry in self._call("/se/log", type="browser")]

    def screenshot(self):
        return base64.b64decode(self._devtools("Page.captureScreenshot")["data"])

    def close(self):
        self._http.delete(self._url, timeout=60)

    def _devtools(self, command, **parameters):
        return self._call("/goog/cdp/execute", cmd=command, params=parameters)

    def _call(self, path, **body):
        response = self._http.post(self._url + path, json=body, timeout=120)
        assert response.ok, response.text
        return response.json()["value"]


@contextlib.contextmanager
def started(chromium, chromedriver):
    with subprocess.Popen([chromedriver, "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            ports = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            url = f"http://127.0.0.1:{next(filter(None, ports))[1]}"
            with contextlib.closing(Browser(url, chromium)) as browser:
                yield browser
        finally:
            driver.terminate()
