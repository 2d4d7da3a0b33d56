"""Programs that fork, exit or set logging up, under the command."""

import json
import sqlite3
from contextlib import closing

import pytest

ALONE_OR_NOT = pytest.mark.parametrize("mode", [(), ("--processes", "1")], ids=["alone", "fleet"])
CONSUME = ("consume", "orders:worker", "--until-empty")
ONCE = "retry=RetryPolicy(max_retries=0)"


@ALONE_OR_NOT
@pytest.mark.parametrize("call", ["work()", "await trio.to_thread.run_sync(work)"])
def test_a_handler_can_use_a_pool_of_processes(project, mode, call):
    pools = """
        import multiprocessing, signal

        def work():
            forking = multiprocessing.get_context("fork")
            for _ in range(5):
                with forking.Pool(2) as pool:
                    pool.map_async(time.sleep, [600, 600])
                child = forking.Process(target=time.sleep, args=[600])
                child.start()
                child.terminate()  # at once, before the child has run a line
                child.join()
                assert child.exitcode == -signal.SIGTERM
            note(len(multiprocessing.active_children()))
    """
    project.app(call, before=pools, args=ONCE)
    project.fill(1)
    project.run(*CONSUME, *mode)
    assert project.read("notes") == "0\n"


@ALONE_OR_NOT
@pytest.mark.parametrize("end", ["sys.exit()", "raise KeyboardInterrupt"])
def test_a_handler_that_exits_fails_only_its_own_message(project, mode, end):
    project.app(f"if order.order_id == 1: {end}\n    note(order.order_id)", args=ONCE)
    project.fill(3)
    log = project.run(*CONSUME, *mode).stderr
    assert (project.handled(), project.counts().failed) == ([0, 2], 1)
    assert "Stopped: the queue is empty" in log


TO_STDERR = """{
    "version": 1,
    "formatters": {"mine": {"format": "mine %(levelname)s %(message)s"}},
    "handlers": {"it": {"class": "logging.StreamHandler", "formatter": "mine"}},
    "root": {"handlers": ["it"]},
}"""
SET_UPS = {
    "dictConfig": (f"logging.config.dictConfig({' '.join(TO_STDERR.split())})", "mine ERROR"),
    "an empty dictConfig": ("logging.config.dictConfig({'version': 1})", "ERROR nexus_trio"),
    "basicConfig": ("logging.basicConfig(format='mine %(levelname)s %(message)s')", "mine ERROR"),
    "a NullHandler": ("logging.root.addHandler(logging.NullHandler())", "ERROR nexus_trio"),
}


@ALONE_OR_NOT
@pytest.mark.parametrize("where", ["module", "lifespan"])
@pytest.mark.parametrize("name", SET_UPS)
def test_a_failure_is_logged_once_whatever_the_set_up(project, mode, where, name):
    set_up, beginning = SET_UPS[name]
    before = f"""
        import logging.config
        {set_up if where == "module" else ""}

        @contextlib.contextmanager
        def lifespan():
            {set_up if where == "lifespan" else ""}
            yield
    """
    project.app("1 / 0", before=before, args=f"lifespan=lifespan, {ONCE}")
    project.fill(1)
    [line] = [x for x in project.run(*CONSUME, *mode).stderr.splitlines() if "is parked" in x]
    assert beginning in line


def test_a_forced_exit_is_logged_though_the_set_up_disables_loggers(project):
    before = f"import logging.config; {SET_UPS['dictConfig'][0]}"
    project.app("os.kill(os.getpid(), 2); os.kill(os.getpid(), 2); time.sleep(600)", before=before)
    project.fill(1)
    assert "mine ERROR Ended by force" in project.run(*CONSUME, code=3).stderr


def test_a_json_line_about_a_message_has_its_id_type_and_handler(project):
    project.app("note(0); 1 / 0", args=ONCE)
    project.fill(1)
    lines = map(json.loads, project.run(*CONSUME, "--log-format", "json").stderr.splitlines())
    [line] = [each for each in lines if each["level"] == "ERROR"]
    [failed] = project.on_queue(lambda transport: transport.list_failed())
    fields = (line["message_id"], line["message_type"], line["handler"])
    assert fields == (failed.message_id, "OrderPlaced", "ship")


def test_a_row_that_was_inserted_by_hand_with_a_text_key_is_handled_and_shown(project):
    project.app("raise ValueError", args=ONCE)
    project.write("orders.py", project.read("orders.py").replace(
        "(order: OrderPlaced):\n    raise ValueError",
        "(order: OrderPlaced, ctx):\n    raise ValueError(ctx.envelope.key)",
    ))  # fmt: skip
    project.fill(1)
    with closing(sqlite3.connect(project.folder / "orders.db")) as db, db:
        db.execute("UPDATE nexus_messages SET key = 'ada', body = CAST(body AS TEXT)")
    project.run(*CONSUME)
    shown = project.run("failed", "show", "orders:worker", "--format", "json").stdout
    assert '"key": "ada"' in shown
    assert "ValueError: ada" in shown
