"""`/metrics`, as Prometheus reads it."""

import subprocess
from urllib.parse import quote

from tests.support.monitoring import Probe, program
from tests.support.processes import wait_until

CONSUMED = "nexus_messenger_messages_consumed_total"


def test_counters_never_fall_and_add_up_across_processes_and_recycles(project):
    probe, last = Probe(), {}
    project.fill(300)
    project.start("consume", "orders:worker", *probe.options, "--processes", "2", "--limit", "70")

    def all_counted():
        now = probe.samples()
        assert [series for series in last if now[series] < last[series]] == []
        last.update({s: v for s, v in now.items() if "_total" in s or "_seconds_" in s})
        return probe.total(CONSUMED) >= 300

    wait_until(all_counted)
    assert probe.total(CONSUMED) == probe.total("messaging_process_duration_seconds_count") == 300
    assert sorted(project.handled()) == list(range(300))
    wait_until(lambda: probe.total("nexus_messenger_worker_recycles_total") >= 3)
    assert probe.total("nexus_messenger_worker_crashes_total") == 0


def test_promtool_accepts_hostile_names_and_like_endpoints(project):
    promtool, probe = program("promtool", "prometheus"), Probe()
    queue = quote('é\\"} 1\nforged{a="')
    project.app(
        dsn={"default": f"sqlite:///a.db?queue={queue}", "b": f"sqlite:///b.db?queue={queue}"}
    )
    project.run("send", "orders:worker", "OrderPlaced", '{"order_id": 1}')
    project.start("consume", "orders:worker", *probe.options)
    wait_until(lambda: probe.total(CONSUMED) == 1 and "_lag{" in probe.get("/metrics")[1])

    text = probe.get("/metrics")[1]
    check = subprocess.run([promtool, "check", "metrics"], input=text.encode(), capture_output=True)
    assert (check.returncode, check.stdout + check.stderr) == (0, b"")
    assert r'messaging_destination_name="é\\\"} 1\nforged{a=\""' in text
    assert sorted(v for s, v in probe.samples().items() if s.startswith(CONSUMED)) == [0, 1]
