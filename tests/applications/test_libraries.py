"""Real asyncio libraries in handlers, against servers on loopback."""

import json
import re
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trio

from nexus_trio import HandlerContext, Producer, Worker
from nexus_trio.testing import open_worker, run
from tests.applications import libraries
from tests.applications.libraries import Call, HurriedCall
from tests.support.processes import PATIENCE, Project, wait_until

FOR_GOOD = 600
# The last is from asyncio's debug mode, about a slow import.
EXPECTED = re.compile(r"HurriedCall .* HandlerTimeoutError|The shutdown deadline cut|Executing <")
APP = """
import os
from contextlib import asynccontextmanager

import libraries
from libraries import Call, HurriedCall
from nexus_trio import HandlerContext, RetryPolicy, Worker

def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\\n")

@asynccontextmanager
async def lifespan():
    async with getattr(libraries, os.environ["LIBRARY"])() as wait:
        await wait(0)
        note("opened")
        yield wait
    note("closed")

worker = Worker(
    "sqlite:///queue.db", loop="asyncio", lifespan=lifespan, retry=RetryPolicy(max_retries=0)
)

@worker.handler(concurrency=4)
async def call(call: Call, ctx: HandlerContext) -> None:
    note("began")
    note(await ctx.state(call.seconds))

# Long enough to connect on a busy machine: psycopg cannot cancel a query that has yet to arrive.
@worker.handler(concurrency=3, timeout=1)
async def hurry(call: HurriedCall, ctx: HandlerContext) -> None:
    try:
        await ctx.state(call.seconds)
    finally:
        note("interrupted")
"""


@pytest.fixture(scope="module")
def web_server():
    """It answers `/N` after N seconds, and keeps connections open."""
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            closing.wait(float(self.path[1:]))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone")

        def handle(self):
            with suppress(ConnectionError):
                super().handle()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        closing.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def _servers(monkeypatch, postgresql, redis_server, web_server):
    monkeypatch.setenv("POSTGRESQL", postgresql.url)
    monkeypatch.setenv("REDIS", f"redis://{redis_server.address}")
    monkeypatch.setenv("HTTP", web_server)


@pytest.mark.parametrize("library", libraries.LIBRARIES)
def test_a_pool_outlasts_timeouts_and_closes_at_a_recycle_and_at_sigterm(library, tmp_path):
    def wait_for(**counts):
        wait_until(lambda: all(noted(word) >= count for word, count in counts.items()), counts)

    def noted(word):
        assert process.poll() is None or not process.returncode, project.read("stderr")
        return project.read("notes").split().count(word)

    with Project(tmp_path) as project, Producer(f"sqlite:///{tmp_path}/queue.db") as producer:
        shutil.copy(libraries.__file__, tmp_path)
        project.write("app.py", APP)
        # As `-W error -X dev`, for the workers of the fleet too.
        project.env |= {"PYTHONWARNINGS": "error", "PYTHONDEVMODE": "1"}
        project.env["LIBRARY"] = library.__name__
        producer.send_many([HurriedCall(FOR_GOOD)] * 3)
        process = project.start(
            "consume", "app:worker", "--processes=1", "--limit=20", "--shutdown-timeout=1",
            "--log-format=json", "--quiet",
        )  # fmt: skip
        try:
            wait_for(interrupted=3)
            producer.send_many([Call(0)] * 25)
            wait_for(done=25, closed=1)
            producer.send_many([Call(FOR_GOOD), Call(0.2)])
            wait_for(began=27)
        finally:
            process.terminate()
            process.wait(PATIENCE)
            print(project.read("stderr"))
        assert [noted(word) for word in ("done", "opened", "closed")] == [26, 2, 2]
        stats = project.stats("app:worker")
        assert (stats["ready"], stats["failed"]) == (1, 3)
        log = [json.loads(line)["message"] for line in project.read("stderr").splitlines()]
    assert [line for line in log if not EXPECTED.match(line)] == []


ON_TRIO = """
import json, trio, libraries
from nexus_trio import RetryPolicy, Worker
from nexus_trio.testing import open_worker

async def error_of(library, *, as_lifespan):
    lifespan = library if as_lifespan else None
    worker = Worker("memory://", lifespan=lifespan, retry=RetryPolicy(max_retries=0))

    @worker.handler
    async def call(call: libraries.Call) -> None:
        async with library() as wait:
            await wait(0)

    try:
        async with open_worker(worker) as app:
            if not as_lifespan:
                await app.send(libraries.Call(0))
            await app.wait_idle()
            errors = [each.error for each in app.failed]
    except Exception as error:
        return str(error)
    return "".join(errors)

async def main():
    print(json.dumps({
        each.__name__: [await error_of(each, as_lifespan=choice) for choice in (False, True)]
        for each in libraries.LIBRARIES
    }))

trio.run(main)
"""


def test_on_trio_the_error_names_the_cure():
    """In a process of its own, since these libraries leave a mess when they have no loop."""
    folder = Path(libraries.__file__).parent
    done = subprocess.run([sys.executable, "-c", ON_TRIO], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    errors = json.loads(done.stdout)
    assert errors.pop("httpx") == ["", ""]  # it works on both loops
    assert errors["sqlalchemy"].pop() == ""  # an engine that is never used needs no loop
    for name, its in errors.items():
        assert all('use Worker(..., loop="asyncio")' in error for error in its), (name, its)


@pytest.mark.parametrize("library", libraries.LIBRARIES)
def test_the_test_kits_clock_waits_for_a_real_server_and_jumps_over_the_rest(library):
    worker = Worker("memory://", loop="asyncio", lifespan=library)
    answers = []

    @worker.handler(timeout=1, concurrency=4)
    async def call(call: Call, ctx: HandlerContext) -> None:
        answers.append((await ctx.state(call.seconds), ctx.attempt, trio_clock.current_time()))

    async def main():
        nonlocal trio_clock
        trio_clock = trio.lowlevel.current_clock()
        async with open_worker(worker) as app:
            for delay in (0, 0, 0, 3600):
                await app.send(Call(0.05), delay=delay)
            await app.wait_idle()

    trio_clock = None
    run(main)
    assert answers == [("done", 1, 0)] * 3 + [("done", 1, 3600)]
