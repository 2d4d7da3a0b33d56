"""Looking at a worker process as a probe or a scraper does."""

import http.client
import json
import os
import shutil
import time

import pytest

from .processes import wait_until
from .servers import free_port


def program(name, package):
    if not (path := shutil.which(name)):
        reason = f"{name} is missing: apt-get install {package}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return path


class Probe:
    def __init__(self):
        self.port = free_port()
        self.options = ("--health", f"127.0.0.1:{self.port}")

    def get(self, path):
        """The status and the text, which are 0 and empty while nothing listens."""
        time.sleep(0.03)  # a tight loop of requests would take the CPU from the worker
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except ConnectionError:
            return 0, ""
        finally:
            connection.close()

    def health(self):
        return json.loads(self.get("/readyz")[1] or "{}")

    def codes(self):
        return self.get("/livez")[0], self.get("/readyz")[0]

    def wait_for(self, state):
        seen = []
        wait_until(lambda: seen.append(self.health()) or seen[-1].get("state") == state, state)
        return seen[-1]

    def samples(self):
        lines = [line for line in self.get("/metrics")[1].split("\n") if line[:1] not in "#"]
        return {series: float(value) for series, value in (x.rsplit(" ", 1) for x in lines)}

    def total(self, name):
        return sum(v for series, v in self.samples().items() if series.partition("{")[0] == name)
