"""A mistake gets one clear message. Only a fault in the user's own code gets a traceback."""

import pytest

APP = "orders:worker"


def message(result):
    assert "Traceback" not in result.output
    assert result.stdout == ""
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return line


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("consume orders", "module:name"),
        ("consume :worker", "module:name"),
        ("consume .orders:worker", "module:name"),
        ("consume orders.py:worker", "try orders:worker"),
        ("consume nowhere:worker", "no module 'nowhere'"),
        ("stats nowhere.deep:worker", "no module 'nowhere.deep'"),
        ("consume orders:wroker", "has no 'wroker'; the workers in it are: worker"),
        ("consume orders:ship", "must be a Worker"),
        (f"consume {APP} -m lots", "such as 512K"),
        (f"consume {APP} -l 0", "--limit"),
        (f"consume {APP} -f 1.5", "--failure-limit"),
        (f"consume {APP} -t nan", "--time-limit"),
        (f"consume {APP} --sleep -1", "--sleep"),
        (f"consume {APP} --shutdown-timeout -1", "--shutdown-timeout"),
        (f"send {APP} Order {{}}", "the known types are: OrderPlaced"),
        (f"send {APP} OrderPlaced {{}}", "order_id"),
        (f"send {APP} OrderPlaced nonsense", "not a valid OrderPlaced"),
        (f"send {APP} OrderPlaced", "either a JSON argument or --file"),
        (f"send {APP} OrderPlaced {{}} --file -", "either a JSON argument or --file"),
        (f"send {APP} OrderPlaced --file no\x1bfile", r"no\x1bfile"),
        (f"send {APP} OrderPlaced {{}} --delay inf", "--delay"),
        (f"stats {APP} --format xml", "--format"),
        (f"failed remove {APP}", "--all"),
        (f"failed remove {APP} --force --error=", "must not be empty"),
        (f"failed retry {APP} 1 --all", "--all"),
    ],
)
def test_a_wrong_command_line_is_wrong_usage(cli, command, expected):
    assert expected in message(cli(*command.split(), code=2))


@pytest.mark.parametrize("command", ["consume", "stats", "failed show"])
@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        ("orders.db", "scheme"),
        ("mysql://me:secret@db/shop", "sqlite://"),
        ("sqlite://orders.db", "three slashes"),
        ("sqlite:///orders.db?colour=red", "redeliver_timeout"),
        ("sqlite:///no/such/folder.db", "folder does not exist"),
        ("sqlite:///orders.py", "not a SQLite database"),
    ],
)
def test_a_wrong_dsn_is_wrong_usage(cli, project, command, dsn, expected):
    project.app(dsn=dsn)
    line = message(cli(*command.split(), APP, code=2))
    assert expected in line
    assert "secret" not in line


def test_a_wrong_handler_signature_is_wrong_usage(cli, project):
    project.app(before="@Worker('memory://').handler\nasync def pack(order): pass")
    assert "the handler pack" in message(cli("consume", APP, code=2))


def test_sending_to_a_queue_that_ends_with_the_command_is_refused(cli, project):
    project.app(dsn="memory://")
    assert "memory://" in message(cli("send", APP, "OrderPlaced", '{"order_id": 1}', code=2))


def test_a_memory_limit_below_the_size_at_start_is_fatal(cli):
    assert "raise the limit" in message(cli("consume", APP, "-m", "1M", code=1))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import orders_helper", "No module named 'orders_helper'"),
        ("os.nothing", "AttributeError"),
        ("def broken(:", "SyntaxError"),
        ("raise BrokenPipeError(32, 'a socket')", "a socket"),
        ("raise ValueError(chr(27) + '[2J')", r"ValueError: \x1b[2J"),
    ],
)
def test_an_error_in_the_users_module_keeps_its_traceback(cli, project, code, expected):
    project.app(before=code)
    output = cli("consume", APP, code=1).stderr
    assert 'orders.py", line' in output
    assert expected in output
