"""Users with exactly the permissions that docs/redis.md lists, and with one fewer."""

import re
import uuid
from pathlib import Path

import pytest

from nexus_trio import Failure, TransportError, open_transport
from nexus_trio.transports import redis
from tests.support.brokers import PLENTY, SERIALIZER, Note, assert_counts, numbers, take
from tests.support.fleet import APP, Fleet
from tests.support.processes import Project
from tests.support.redis_server import Pair, RedisServer

PAGE = (Path(__file__).parents[3] / "docs" / "redis.md").read_text()
LISTED = {
    role: re.findall(r"\+[a-z|]+", rules)
    for role, rules in re.findall(r"^ACL SETUSER (\w+) (.*(?:\n  .*)*)", PAGE, re.MULTILINE)
}


async def as_stats_does(transport):
    await transport.statistics()
    await transport.paused()


FIRST_CALLS = {
    "sender": lambda transport: transport.send(Note(1)),
    "monitor": as_stats_does,
    "operator": lambda transport: transport.requeue_failed(None),
    "worker": lambda transport: transport.prepare(),
}


def dsn_for(broker, commands, keys=("~{}", "~{}__*")):
    user = uuid.uuid4().hex
    rules = [*commands, *(pattern.format(broker.stream) for pattern in keys)]
    broker.call("ACL", "SETUSER", user, "on", ">secret", *rules)
    return broker.dsn.replace("//", f"//{user}:secret@")


def test_the_page_lists_every_command_in_the_scripts_for_a_worker():
    lua = "".join(path.read_text() for path in Path(redis.__file__).parent.rglob("*.lua"))
    calls = re.findall(r"call(?:_with)?\('(XINFO', '\w+|XGROUP', '\w+|[A-Z]+)'", lua)
    used = {"+" + call.replace("', '", "|").lower() for call in calls}
    assert used | {"+eval", "+evalsha", "+info", "+wait", "+xread"} == set(LISTED["worker"])


def test_a_whole_life_needs_no_more_than_the_page_says(own_broker, tmp_path):
    dsns = {role: dsn_for(own_broker, commands) for role, commands in LISTED.items()}
    work = "job.number % 10 or os.path.exists('mended') or fail(ValueError())"
    options = "retry=RetryPolicy(max_retries=1, delay=0.01)"

    with Project(tmp_path) as project:
        for role, dsn in dsns.items():  # the same program for each, with its own user
            project.write(f"as_{role}.py", APP.format(dsn=dsn, work="pass", options=""))
        fleet = Fleet(project, dsns["worker"], keys=3, work=work, options=options)
        fleet.dsn = dsns["sender"]
        fleet.send(29)
        project.run("send", "as_sender:worker", "Job", '{"number": 29}')
        assert fleet.add("--limit", "5").wait(60) == 0
        assert fleet.add("--until-empty").wait(60) == 0
        assert '"failed": 3' in project.run("stats", "as_monitor:worker", "--format", "json").stdout
        assert "ValueError" in project.run("failed", "show", "as_operator:worker").stdout
        project.write("mended", "")
        project.run("failed", "retry", "as_operator:worker", "--all")
        assert fleet.add("--until-empty").wait(60) == 0
        fleet.progress()
        assert sorted(number for number, _ in fleet.handled) == list(range(30))
    assert own_broker.call("ACL", "LOG") == []


async def test_senders_and_operators_need_no_more_for_delays_and_other_groups(broker, transport):
    broker.call("XGROUP", "CREATE", broker.stream, "other", 0, "MKSTREAM")
    async with open_transport(dsn_for(broker, LISTED["sender"]), SERIALIZER) as sender:
        await sender.send(Note(1), delay=0.001)
        await transport.reject([Failure(d, "no") for d in await take(transport, 1)])
    async with open_transport(dsn_for(broker, LISTED["operator"]), SERIALIZER) as operator:
        assert await operator.requeue_failed(None) == 1
    await assert_counts(transport, ready=1)


@pytest.mark.parametrize("role", FIRST_CALLS)
async def test_each_missing_command_is_named_before_anything_is_done(broker, role):
    for command in set(LISTED[role]) - {"+info", "+wait"}:
        dsn = dsn_for(broker, set(LISTED[role]) - {command})
        named = rf"needs: {re.escape(command)}$|to run the '{re.escape(command[1:])}' command"
        with pytest.raises(TransportError, match=named):
            async with open_transport(dsn, SERIALIZER) as transport:
                await FIRST_CALLS[role](transport)
    assert broker.call("KEYS", f"{broker.stream}*") == []


@pytest.mark.parametrize(("rule", "named"), [("-@dangerous", "INFO"), ("-wait", "WAIT")])
async def test_a_user_that_cannot_wait_for_replicas_is_told_once(broker, caplog, rule, named):
    dsn = dsn_for(broker, ["+@all", rule])
    for options in ({}, {"wait_for_replicas": False}):
        async with open_transport(dsn, SERIALIZER, options=options) as transport:
            await transport.prepare()
            [line] = caplog.messages
            await transport.send(Note(1))
            assert not await transport.ack(await take(transport, 1))
    assert caplog.messages == [line]
    assert line.startswith(f"Redis refuses {named}, so sends cannot wait for replicas")


async def test_a_service_without_info_and_wait_can_fail_over(redis_server, tmp_path_factory):
    arguments = ["--user", "plain", "on", ">secret", "~*", "+@all", "-info"]
    arguments += ["--rename-command", "WAIT", ""]
    with Pair(tmp_path_factory.mktemp("redis"), arguments=arguments) as pair:
        async with open_transport(f"redis://plain:secret@{pair.front.address}", SERIALIZER) as ours:
            await ours.send(Note(1))
            pair.fail_over()
            pair.rejoin()
            await ours.send(Note(2))
            assert numbers(await ours.get(5, PLENTY))[-1] == 2
        with pytest.raises(TransportError, match="read-only replica"):
            async with open_transport(f"redis://plain:secret@{pair.replica.address}", SERIALIZER):
                pass


@pytest.mark.parametrize("role", FIRST_CALLS)
@pytest.mark.parametrize("keys", ["~{}", "~{}__*"])
async def test_missing_keys_are_named(broker, role, keys):
    async with open_transport(dsn_for(broker, ["+@all"], [keys]), SERIALIZER) as transport:
        with pytest.raises(TransportError, match=rf": ~{broker.stream} ~{broker.stream}__\*$"):
            await FIRST_CALLS[role](transport)


async def test_a_command_that_the_server_lacks_is_named(redis_server, tmp_path_factory):
    arguments = ["--rename-command", "HRANDFIELD", ""]
    with RedisServer(tmp_path_factory.mktemp("redis"), arguments=arguments) as server:
        async with open_transport(f"redis://{server.address}", SERIALIZER) as transport:
            with pytest.raises(TransportError, match=r"Redis 6\.2 .*: HRANDFIELD"):
                await transport.prepare()
