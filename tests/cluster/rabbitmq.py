"""Three RabbitMQ nodes behind a load balancer, with a quorum queue."""

import itertools
import os
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from tests.support.proxy import Proxy
from tests.support.rabbitmq_server import RabbitServer

from .trial import GOAL_SECONDS, PATIENCE, Cluster, Fault

#: How long the balancer's health check takes to notice that a node is gone.
CHECK_SECONDS = 2
#: RabbitMQ's default, unless NET_TICKTIME says otherwise.
TICK_SECONDS = int(os.environ.get("NET_TICKTIME", 60))
#: The nodes keep a frozen one's messages for up to 1.25 times that. Then workers must handle them.
BACKLOG_SECONDS = max(GOAL_SECONDS, 1.75 * TICK_SECONDS)
CONFIG = f"net_ticktime = {TICK_SECONDS}"
if milliseconds := os.environ.get("CONSUMER_DISCONNECTED_TIMEOUT"):  # from RabbitMQ 4.3 on
    CONFIG += f"\nconsumer_disconnected_timeout = {milliseconds}"


class Balancer(Proxy):
    """It gives new connections to the nodes in turn, and never cuts one that it has made."""

    def __init__(self, nodes):
        self._nodes = itertools.cycle(nodes)
        self.gone = None
        super().__init__(None)

    @property
    def target(self):
        return next(node for node in self._nodes if node is not self.gone).port

    @target.setter
    def target(self, port):
        pass


def _leads(node):
    return "leader" in node.evaluate("ets:lookup(ra_state, '%2F_jobs')")


@contextmanager
def open_cluster(folder):
    with ExitStack() as stack:
        nodes = []
        for number in 1, 2, 3:
            (place := folder / str(number)).mkdir()
            first = nodes[0] if nodes else None
            nodes.append(stack.enter_context(RabbitServer(place, first, CONFIG)))
        balancer = stack.enter_context(Balancer(nodes))

        def strike(node, harm):
            others = [each for each in nodes if each is not node]
            led, began = _leads(node), time.monotonic()
            harm(node)
            time.sleep(CHECK_SECONDS)
            balancer.gone = node
            if led:
                while not any(map(_leads, others)):
                    assert time.monotonic() < began + PATIENCE, "the queue elected no leader"
                    time.sleep(0.5)
                print(f"  (the queue had a new leader within {time.monotonic() - began:.1f} s)")

        def heal(node, mend):
            mend(node)
            node.control("await_startup")  # a node listens before it takes other commands
            node.control("await_online_nodes", "3")
            balancer.gone = None

        # In this order each victim has connections, as the fault before it has driven them there.
        faults = [
            Fault(f"node {number} {name}", partial(strike, node, harm), partial(heal, node, mend))
            for name, harm, mend in [
                ("killed", RabbitServer.kill, RabbitServer.start),
                ("frozen", RabbitServer.freeze, RabbitServer.thaw),
                ("restarted", RabbitServer.stop, RabbitServer.start),
            ]
            for number, node in enumerate(nodes, 1)
        ]
        url = f"amqp://guest:guest@{balancer.address}/%2f/jobs"
        dsn = f"{url}?queues[jobs][arguments][x-queue-type]=quorum"
        yield Cluster(dsn, faults, keeps_order=False, backlog_seconds=BACKLOG_SECONDS)
