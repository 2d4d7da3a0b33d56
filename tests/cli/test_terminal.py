"""What a person at a terminal sees."""

import os
import pty
import re
import subprocess

import pytest

from tests.support.processes import wait_until


def uncoloured(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def left_on_screen(text):
    """The rows that remain, once carriage returns and erasures have had their effect."""
    rows = []
    for written in uncoloured(text).split("\n"):
        row = ""
        for part in written.split("\r"):
            row = part[3:] if part.startswith("\x1b[K") else part + row[len(part) :]
        rows.append(row)
    return rows


def test_the_live_line_shows_progress_and_leaves_prints_and_logs_whole(project):
    body = """await wait_for("go" if order.order_id == 2 else "orders.py")
    print("shipping", end=" "); await trio.sleep(0.3); print(order.order_id)
    logging.info("sent")"""
    project.app(body, before="logging.basicConfig(level='INFO', format='%(message).8s')")
    project.fill(4)
    limits = ["-l", "4", "-m", "1G", "-t", "3600", "-f", "5"]
    terminal = project.start_on_terminal("consume", "orders:worker", *limits, columns=160)
    line = r"\d/s  2 processed  [12] in flight  limit \S+ 50%  memory .*time .*failures \S+ 0%"
    wait_until(lambda: re.search(line, uncoloured(terminal.text)), "the live line")
    project.write("go", "")
    assert terminal.wait() == 0
    work = [row for n in range(4) for row in (f"shipping {n}", "sent")]
    assert left_on_screen(terminal.text) == ["Consumin", *work, "Recyclin", "Stopped:", ""]


def test_the_live_line_tells_failed_attempts_from_parked_messages(project):
    body = """from nexus_trio import UnrecoverableError
    raise UnrecoverableError if order.order_id else ValueError"""
    project.app(body, args="retry=RetryPolicy(delay=3600, max_delay=3600)")
    project.fill(2)
    terminal = project.start_on_terminal("consume", "orders:worker", columns=80)
    line = "2 failed attempts  1 parked"
    wait_until(lambda: re.search(line, uncoloured(terminal.text)), "the live line")


def test_the_live_line_fits_a_narrow_terminal_and_prints_stay_on_standard_output(project):
    project.app("await trio.sleep(0.3); print('shipping')")
    project.fill(1)
    terminal = project.start_on_terminal(
        "consume", "orders:worker", "-l", "1", columns=30, stdout=subprocess.PIPE
    )
    assert terminal.wait() == 0
    assert terminal.process.stdout.read() == b"shipping\n"
    drawn = [part for part in uncoloured(terminal.text).split("\r") if "/s" in part]
    assert {len(part.removeprefix("\x1b[K")) for part in drawn} == {29}


def test_a_long_send_shows_a_progress_bar(project):
    slow_broker = """
    publish = Transport.publish
    async def slowly(*args, **kwargs):
        await trio.sleep(0.25)
        await publish(*args, **kwargs)
    Transport.publish = slowly
    """
    project.app(before=slow_broker)
    project.write("in.jsonl", '{"order_id": 1}\n' * 6000)
    terminal = project.start_on_terminal("send", "orders:worker", "OrderPlaced", "--file=in.jsonl")
    assert terminal.wait() == 0
    assert re.search(r"Sending .* 5000/6000", uncoloured(terminal.text))
    assert "Sent 6000 OrderPlaced messages" in terminal.text


@pytest.mark.parametrize("mode", [(), ("--processes", "1")], ids=["alone", "processes"])
def test_a_terminal_that_has_gone_fails_no_handler_that_prints(project, mode):
    body = "note('began'); await wait_for('go'); print('shipping'); note(order.order_id)"
    project.app(body, args="retry=RetryPolicy(0)")
    project.fill(3)
    ours, theirs = pty.openpty()
    command = ("consume", "orders:worker", "--until-empty", "--no-ansi", *mode)
    worker = project.start(*command, stdout=theirs, stderr=theirs)
    os.close(theirs)
    project.wait_for("notes", "began")
    os.close(ours)  # as when an ssh connection drops
    project.write("go")
    assert (worker.wait(60), project.handled()) == (0, [0, 1, 2])
