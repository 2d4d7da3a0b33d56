"""A Redis primary and its replica, which three sentinels watch and fail over."""

import time
from contextlib import ExitStack, contextmanager

from tests.support.processes import wait_until
from tests.support.redis_server import SERVICE, RedisServer, SentinelServer, new_folder

from .trial import Cluster, Fault


@contextmanager
def open_cluster(folder):
    with ExitStack() as stack:
        nodes = [stack.enter_context(RedisServer(new_folder(folder))) for _ in range(2)]
        nodes[1].follow(nodes[0])
        sentinels = [
            stack.enter_context(SentinelServer(new_folder(folder), nodes[0].port, quorum=2))
            for _ in range(3)
        ]
        watched = Watched(nodes, sentinels)
        watched.wait_whole()
        hosts = "&".join(f"host[{each.address}]" for each in sentinels)
        yield Cluster(f"redis:///jobs/workers?{hosts}&sentinel={SERVICE}", watched.faults())


class Watched:
    def __init__(self, nodes, sentinels):
        self.nodes, self.sentinels = nodes, sentinels
        self.primary, self.replica = nodes

    def wait_whole(self):
        """It is up to the sentinels to make a replica of a node that comes back."""

        def is_whole():
            ports = {each.primary_port() for each in self.sentinels}
            self.replica, self.primary = sorted(self.nodes, key=lambda node: node.port in ports)
            return (
                len(ports) == 1
                and self.replica.info().get("master_link_status") == "up"
                and all(
                    (each.healthy("REPLICAS"), each.healthy("SENTINELS")) == (1, 2)
                    for each in self.sentinels
                )
            )

        wait_until(is_whole, "the sentinels to agree on a primary with a replica")

    def faults(self):
        for role in ("primary", "replica"):
            yield from self._faults_of(f"the {role}", lambda role=role: getattr(self, role))
        yield Fault("an operator has the sentinels fail over", self._fail_over, self.wait_whole)
        # Last, since a sentinel that was frozen does nothing for the next 30 s.
        for number, sentinel in enumerate(self.sentinels, 1):
            yield from self._faults_of(f"sentinel {number}", lambda sentinel=sentinel: sentinel)

    def _has_failed_over(self):
        return all(each.primary_port() == self.replica.port for each in self.sentinels)

    def _fail_over(self):
        self.sentinels[0].call("SENTINEL", "FAILOVER", SERVICE)
        wait_until(lambda: self.sentinels[0].primary_port() == self.replica.port, "the failover")

    def _faults_of(self, name, find):
        def heal(how):
            how()
            self.wait_whole()

        def lose(how):
            began = time.monotonic()
            how()
            if find() is self.primary:
                wait_until(self._has_failed_over, "the failover")
                print(f"  (the sentinels failed over in {time.monotonic() - began:.1f} s)")

        def restart():
            find().stop()
            find().start()

        yield Fault(f"{name} is killed", lambda: lose(find().kill), lambda: heal(find().start))
        yield Fault(f"{name} is restarted", restart, self.wait_whole)
        yield Fault(f"{name} is frozen", lambda: lose(find().freeze), lambda: heal(find().thaw))
