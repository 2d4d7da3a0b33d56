"""`kill -9` may repeat messages, and never loses one."""

import random
import time

from nexus_trio import TransportStatistics
from tests.support.processes import wait_until

DSN = "sqlite:///orders.db?redeliver_timeout=0.5"


def test_twenty_kills_at_random_moments_lose_none_of_10000_messages(project):
    # A run stalls after 450 messages, so however late a kill lands, work is left for the rest.
    body = """note(order.order_id); done.append(1); time.sleep(0.0002)
    if len(done) >= 450 and not os.path.exists("last-run"): await trio.sleep_forever()"""
    project.app(body, dsn=DSN, before="done = []")
    project.fill(10_000)
    chance = random.Random(9)
    for _ in range(20):
        goal = project.read("notes").count("\n") + chance.randint(1, 400)
        worker = project.start("consume", "orders:worker")
        wait_until(lambda goal=goal: project.read("notes").count("\n") >= goal)
        time.sleep(chance.uniform(0, 0.005))
        worker.kill()
        assert worker.wait() == -9
    assert len(set(project.handled())) < 10_000

    project.write("last-run", "")
    project.run("consume", "orders:worker", "--until-empty")
    assert set(project.handled()) == set(range(10_000))
    assert len(project.handled()) > 10_000, "no kill landed between a handler and its ack"
    assert project.counts() == TransportStatistics(0, 0, 0, 0)


def test_a_kill_with_messages_in_the_mailbox_brings_all_back(project):
    body = """if order.order_id == 500: note("stuck"); await wait_for("go")
    note(order.order_id)"""
    project.app(body, dsn=DSN)
    project.fill(1000)
    worker = project.start("consume", "orders:worker")
    project.wait_for("notes", "stuck")
    wait_until(lambda: (c := project.counts()).in_flight > 1 and c.in_flight + c.ready == 500)
    worker.kill()
    worker.wait()

    project.write("go", "")
    project.run("consume", "orders:worker", "--until-empty")
    assert sorted(project.handled()) == list(range(1000))
