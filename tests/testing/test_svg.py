"""The timeline's picture stays readable, whatever happened."""

import random
from itertools import combinations
from xml.etree import ElementTree

import pytest

from nexus_trio.testing import Moment, Timeline, Work
from nexus_trio.testing.svg import WIDTH, _width


def texts(timeline, title=""):
    return ElementTree.fromstring(timeline.svg(title)).findall("{*}text")


def words(timeline, title=""):
    return [text.text for text in texts(timeline, title)]


def working(*spans, outcome="handled", label="job"):
    return Timeline(work=[Work("/user/a", 0, start, end, outcome, label) for start, end in spans])


def test_an_empty_timeline_has_only_an_axis():
    assert words(Timeline()) == ["0 s"]


@pytest.mark.parametrize(
    ("end", "tick"), [(0.008, "2 ms"), (7.3, "2 s"), (3600, "20 min"), (40_000, "4 h")]
)
def test_ticks_are_round_and_in_fitting_units(end, tick):
    assert tick in words(working((0, end)))


def test_the_legend_has_only_what_appears():
    shown = set(words(working((0, 1), outcome="failed")))
    assert shown & {"handled", "failed", "unfinished", "crashed", "deadline"} == {"failed"}


def test_work_at_one_instant_is_counted_and_hides_no_failure():
    timeline = working(*[(1, 1)] * 299)
    timeline.work.insert(5, Work("/user/a", 0, 1, 1, "failed", "job"))
    assert {"\u00d7300", "handled", "failed"} <= set(words(timeline))


def test_a_few_busy_seconds_in_an_hour_keep_their_labels():
    shown = words(working((0, 1), (1, 2), (3598, 3599), (3599, 3600)))
    assert shown.count("job") == 4
    assert {"1 s", "time cut short"} <= set(shown)


def test_children_are_indented_under_their_parent():
    paths = ["/user/a", "/user/b", "/user/a/child"]
    a, child, b = texts(Timeline([Moment(0, path, "started") for path in paths]))[:3]
    assert [a.text, child.text, b.text] == ["a", "child", "b"]
    assert float(a.get("x")) == float(b.get("x")) < float(child.get("x"))


def test_a_fault_is_named():
    assert "the ack is lost" in words(Timeline([Moment(1, "", "fault", "the ack is lost")]))


def test_the_order_of_tasks_within_an_instant_does_not_change_the_picture():
    moments = [Moment(0, path, "started") for path in ("/user/a", "/user/b")]
    assert Timeline(moments).svg() == Timeline(moments[::-1]).svg()


def test_users_text_stays_text():
    shown = words(working((0, 1), label="<b>&\x00\ud800"), "</svg>\x1b")
    assert {"<b>&\\x00\\ud800", "</svg>\\x1b"} <= set(shown)


@pytest.mark.parametrize("seed", range(20))
def test_labels_neither_overlap_nor_leave_the_picture(seed):
    chance, timeline, now = random.Random(seed), Timeline(), 0
    for _ in range(chance.choice([3, 20, 400])):
        actor = chance.choice(["/user/a", "/user/a/" + "W" * 60])
        start = now + chance.choice([0, 0, 0.01, 1, 900 * (seed % 2)])
        now = start + chance.choice([0, 0.3, 2])
        label = "M" * chance.randrange(50)
        timeline.work.append(Work(actor, chance.randrange(3), start, now, "handled", label))
        timeline.moments.append(Moment(now, "", chance.choice(["shutdown", "deadline", "fault"])))
        timeline.depths.setdefault(actor, []).append((now, chance.randrange(2000)))
    boxes = []
    for text in texts(timeline, "title " * 50):
        x, y, size = (float(text.get(key)) for key in ("x", "y", "font-size"))
        boxes.append((x, x + _width(text.text, size), y - size, y))
    assert all(left >= 0 and right <= WIDTH for left, right, _, _ in boxes)
    for a, b in combinations(boxes, 2):
        assert a[1] <= b[0] or b[1] <= a[0] or a[3] <= b[2] or b[3] <= a[2]
