"""An APP for tests of the hard deadline and of `--processes`."""

import psutil

# The same rules with shorter waits. Each module has its own name for a constant it imports.
HURRY = """
from nexus_trio.cli.running import deadline, process, signals
from nexus_trio.worker import progress, timeouts
timeouts.STUCK_SECONDS = deadline.STUCK_SECONDS = 0.3
deadline.CLEAN_UP_SECONDS = process.CLEAN_UP_SECONDS = signals.CLEAN_UP_SECONDS = 1.5
progress.BLOCKED_SECONDS = deadline.BLOCKED_SECONDS = 0.6
deadline._TICK_SECONDS, process.BEAT_SECONDS = 0.05, 0.1
"""

# On a busy machine, a short time limit could pass before the first call has begun.
LIMITS_WAIT_FOR_A_CALL = """
watch = LifecycleWatchdog.__call__
async def watch_from_the_first_call(self, ctx):
    while not (os.path.exists("notes") and "began" in open("notes").read()):
        await trio.sleep(0.01)
    await watch(self, ctx)
LifecycleWatchdog.__call__ = watch_from_the_first_call
"""

NOTE_PHASES = """
tell = process.Reporter.tell
def note_and_tell(self, report):
    note(f"phase-{report.phase}:{os.getpid()}")
    tell(self, report)
process.Reporter.tell = note_and_tell
"""

# On a busy machine, handing messages back could take longer than a second Ctrl-C allows.
NO_FORCE_AT_A_SECOND_CTRL_C = "import nexus_trio.cli.running.signals as s; s.AT_ONCE_SECONDS = 60"

APP = """
import asyncio, contextlib, ctypes, os, threading, time
import anyio, attrs, trio
from nexus_trio import *

@attrs.frozen
class OrderPlaced:
    order_id: int

def note(text):
    with open("notes", "a") as file:
        file.write(f"{{text}}\\n")

def hold_the_gil(seconds=600):
    ctypes.PyDLL(None).sleep(seconds)

async def ignore_cancellation():
    with anyio.CancelScope(shield=True):
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await anyio.sleep_forever()

@contextlib.asynccontextmanager
async def lifespan():
    async with anyio.create_task_group() as background:
        {enter}
        note(f"ready:{{os.getpid()}}")
        yield
        note(f"left:{{os.getpid()}}")
        {leave}

worker = Worker(
    "sqlite:///orders.db?redeliver_timeout={lease}", loop="{loop}", lifespan=lifespan,
    retry=RetryPolicy(max_retries={retries}, delay=0),
)

@worker.handler({options})
{kind} ship(order: OrderPlaced):
    note(f"began:{{os.getpid()}}")
    {body}
    note(order.order_id)
"""


def write_app(project, body="pass", after="", **parts):
    defaults = {"enter": "pass", "leave": "pass", "options": "", "kind": "async def"}
    parts = {**defaults, "lease": 30, "retries": 1, "loop": "trio", **parts}
    project.write("orders.py", HURRY, APP.format(body=body, **parts), after)


def pids(project, event):
    """The processes that noted `event`, in order."""
    lines = project.read("notes").split()
    return [int(line.partition(":")[2]) for line in lines if line.startswith(f"{event}:")]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
