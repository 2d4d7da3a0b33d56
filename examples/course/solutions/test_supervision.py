"""A restart cannot mend a wrong password: let PermissionError escalate at once."""

import pytest
import trio

from nexus_trio import Directive, Supervision, open_actor_system
from nexus_trio.testing import run


def decide(error):
    return Directive.ESCALATE if isinstance(error, PermissionError) else Directive.RESTART


def test_only_a_wrong_password_escalates():
    errors, runs = [OSError("no route"), PermissionError("wrong password")], []

    async def client(ctx):
        runs.append(trio.current_time())
        raise errors[min(len(runs), 2) - 1]

    async def main():
        async with open_actor_system() as system:
            system.spawn(client, supervision=Supervision(decide=decide))
            await trio.sleep(60)

    with pytest.raises(PermissionError):
        run(main)
    assert len(runs) == 2
