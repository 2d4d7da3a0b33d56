import ast
import importlib
import inspect
import subprocess
import sys
import threading
from pathlib import Path

import aiokafka
import aiokafka.admin
import pytest

from nexus_trio import kafka as ours
from nexus_trio.kafka.admin import NewPartitions

ROOT = Path(__file__).parents[2]


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    return done.returncode, done.stdout + done.stderr


def shape(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.iscoroutinefunction(function), [(p.name, p.kind, p.default) for p in parameters]


@pytest.mark.parametrize(
    "theirs",
    [aiokafka.AIOKafkaConsumer, aiokafka.AIOKafkaProducer, aiokafka.admin.AIOKafkaAdminClient],
)
def test_methods_have_aiokafkas_names_and_defaults(theirs):
    names = ["__init__", *(name for name in vars(theirs) if not name.startswith("_"))]
    mine = getattr(ours, theirs.__name__)
    assert {n: shape(getattr(mine, n)) for n in names} == {
        n: shape(getattr(theirs, n)) for n in names
    }


@pytest.mark.parametrize("name", ["abc", "errors", "metrics", "structs"])
def test_the_classes_are_aiokafkas_own_and_the_stubs_list_them_all(name):
    mine, theirs = (
        importlib.import_module(f"{p}.{name}") for p in ("nexus_trio.kafka", "aiokafka")
    )
    classes = {
        c for c in vars(theirs).values() if inspect.isclass(c) and c.__module__ == theirs.__name__
    }
    assert {getattr(mine, c.__name__) for c in classes} == classes
    stub = ast.parse(Path(mine.__file__ + "i").read_text())
    assert {n.name for n in stub.body if isinstance(n, ast.ClassDef)} == {
        c.__name__ for c in classes
    }


def test_importing_without_aiokafka_names_the_extra():
    _, output = python("-c", "import sys; sys.modules['aiokafka'] = None; import nexus_trio.kafka")
    assert "nexus-trio[kafka]" in output


async def test_the_admin_client_manages_topics(topic):
    async with topic.admin() as admin:
        assert topic.name in await admin.list_topics()
        response = await admin.create_partitions({topic.name: NewPartitions(3)})
        assert response.topic_errors[0][1] == 0
        assert len((await admin.describe_cluster())["brokers"]) == 1


async def test_no_thread_is_left(topic):
    before = set(threading.enumerate())
    await topic.fill(1)
    assert await topic.read(1) == [b"0"]
    assert [t for t in set(threading.enumerate()) - before if "Trio" not in t.name] == []


FORGETFUL = """
import os, sys, trio
from nexus_trio.kafka import AIOKafkaConsumer, AIOKafkaProducer

async def main(address, topic):
    group = topic + str(os.getpid())
    await AIOKafkaConsumer(topic, bootstrap_servers=address, group_id=group).start()
    producer = AIOKafkaProducer(bootstrap_servers=address)
    await producer.start()
    print("offset", (await producer.send_and_wait(topic, b"x", partition=0)).offset, flush=True)

trio.run(main, *sys.argv[1:])
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
trio.run(main, *sys.argv[1:])
"""


async def test_forgotten_clients_do_not_hang_exit_and_a_forked_child_works(topic):
    status, output = python("-c", FORGETFUL, topic.server.address, topic.name)
    assert status == 0, output
    assert "offset 1" in output


def test_the_example_runs(kafka):
    status, output = python("-W", "error", "examples/kafka_client.py", kafka.address)
    assert status == 0, output
    assert "read b'three'" in output
