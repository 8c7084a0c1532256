"""A running `rankwire dashboard`, and a headless Chromium to look at it with."""

import base64
import http.client
import json
import re
from urllib.parse import urlsplit

from support.command import WAIT_LIMIT, binary, wait_until


def request(port, path, method="GET", body=None, **headers):
    """The status, the headers and the text of a reply from 127.0.0.1."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=WAIT_LIMIT)
    try:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read().decode()
    finally:
        connection.close()


class Dashboard:
    """It is a process of `cluster`."""

    def __init__(self, cluster, *flags):
        self.server = cluster.spawn([binary("cli/rankwire"), "dashboard", *flags])
        self.url = self.server.read_line()
        self.port, self.root = urlsplit(self.url).port, urlsplit(self.url).path

    def get(self, name):
        status, _, text = request(self.port, self.root + name)
        return status, text


class Browser:
    """Speaks WebDriver to a chromedriver, which is a process of `cluster`."""

    def __init__(self, cluster, chromedriver):
        driver = cluster.spawn([chromedriver, "--port=0"])
        while not (ready := re.search(r"successfully on port (\d+)", driver.read_line())):
            pass
        self._port, self._session = int(ready[1]), "/session"
        # Its sandbox does not start as root, which a user namespace makes us.
        flags = ["--headless", "--no-sandbox", "--disable-background-networking"]
        wanted = {
            "goog:chromeOptions": {"args": [*flags, "--no-proxy-server", "--disable-lcd-text"]},
            "goog:loggingPrefs": {"browser": "ALL", "performance": "ALL"},
        }
        self._session += "/" + self._send("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def _send(self, path, method="POST", **body):
        encoded = json.dumps(body) if method == "POST" else None
        status, _, text = request(self._port, self._session + path, method, encoded)
        assert status == 200, text
        return json.loads(text)["value"]

    def close(self):
        self._send("", "DELETE")

    def open(self, url, width=1280, height=760):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._send("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size)
        self._send("/url", url=url)

    def each(self, selector, expression="e.innerText"):
        """What a JavaScript expression gives for each element `e` that matches and is displayed."""
        found = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        script = f"return {found}.map(e => {expression})"
        return self._send("/execute/sync", script=script, args=[selector])

    def await_text(self, selector, text):
        return wait_until(lambda: [each for each in self.each(selector) if text in each])[0]

    def click(self, selector):
        (element,) = self._send("/element", using="css selector", value=selector).values()
        self._send(f"/element/{element}/click")

    def screenshot(self):
        return base64.b64decode(self._send("/screenshot", "GET"))

    def console(self):
        """The messages since the last call. The same goes for `requests`."""
        return [each["message"] for each in self._send("/se/log", type="browser")]

    def requests(self):
        log = self._send("/se/log", type="performance")
        events = [json.loads(each["message"])["message"] for each in log]
        sent = [each for each in events if each["method"] == "Network.requestWillBeSent"]
        return [each["params"]["request"]["url"] for each in sent]
