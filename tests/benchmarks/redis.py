import tempfile
import uuid
from pathlib import Path

from tests.support import symfony
from tests.support.redis_server import RedisServer

from . import ours
from .harness import Contender, Goal, compare

BARE = "bare redis.asyncio, batches of 500"


def run(rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder), persistent=False) as server,
    ):

        def dsn(stream):
            return f"redis://{server.address}/{stream}/bench"

        def nexus_trio(trial):
            return ours.consume(trial, dsn(uuid.uuid4().hex))

        def bare(trial):
            ours.send(trial, dsn(stream := uuid.uuid4().hex))
            return trial.call("redis_bare:consume", server.port, stream, "bench")

        contenders = [
            Contender("nexus-trio", 100_000, nexus_trio),
            ours.keyed_contender(lambda: dsn(uuid.uuid4().hex)),
            Contender(BARE, 100_000, bare),
            symfony.contender(lambda: dsn(uuid.uuid4().hex)),
        ]
        goals = [
            Goal("nexus-trio", "Symfony", 15),
            Goal("nexus-trio", BARE, 0.5),
            Goal(ours.KEYED, "nexus-trio", 0.5),
        ]
        compare("Redis", contenders, goals, rounds)
