"""Large messages and the size of the process. A receiver holds 64 MiB at most."""

import pytest

from nexus_trio import Outgoing
from tests.support.brokers import Rabbit, Redis, Sqlite
from tests.support.fleet import Fleet
from tests.support.processes import Project, peak_mib

SHAPES = {
    "headers": (5000, 0, {"note": "x" * 60_000}),
    "bodies": (24, 15 * 2**20, {}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", [Sqlite, Redis, Rabbit], ids=lambda kind: kind.__name__.lower())
def test_a_worker_stays_under_250_mib(request, tmp_path, kind, shape):
    count, padding, headers = SHAPES[shape]
    broker = kind(request.getfixturevalue(kind.fixture))

    async def fill(transport):
        step = count // 24
        for first in range(0, count, step):
            numbers = range(first, min(first + step, count))
            bodies = [b'{"number": %d, "note": "%s"}' % (n, b"x" * padding) for n in numbers]
            await transport.publish([Outgoing(body, {"type": "Job", **headers}) for body in bodies])

    with Project(tmp_path) as project:
        work = f"await trio.sleep({0.2 if padding else 0.001})"
        fleet = Fleet(project, broker.dsn, work=work, options="concurrency=10")
        fleet.call(fill)
        worker = fleet.add()
        fleet.sent = count
        fleet.wait_for(count)
        assert peak_mib(worker) < 250
