"""The benchmarks are run by hand, so these notice when a change breaks them. Nothing is timed."""

import shutil

import pytest

from . import local, publish
from .harness import Comparison, Trial


@pytest.fixture
def page(tmp_path, monkeypatch):
    copy = shutil.copy(publish.PAGE, tmp_path / publish.PAGE.name)
    monkeypatch.setattr(publish, "PAGE", copy)
    return copy


def test_our_local_contenders_report_their_figures(tmp_path):
    contenders = {each.name: each for table in local.comparisons() for each in table.contenders}
    assert contenders["nexus-trio, tell"].measure(Trial(tmp_path, 100))["rate"] > 0
    assert contenders["5,000 actors"].measure(Trial(tmp_path, 100))["spawn_us"] > 0


def test_publishing_replaces_one_table_and_its_bars(page):
    before, _, rest = page.read_text().partition("<!-- PostgreSQL -->")
    after = rest.partition("<!-- / -->")[2]
    publish.table(Comparison("PostgreSQL", []), {"nexus-trio": {"rate": 7_654_321}}, 3)

    table = page.read_text().removeprefix(before).removesuffix(after)
    assert table.startswith("<!-- PostgreSQL -->")
    assert table.count("<!--") == 2
    assert "| nexus-trio | 7,650,000 " in table
    assert "PgQueuer" not in table
    chart = page.with_suffix(".svg").read_text()
    assert ">7,650,000<" in chart
    assert "PgQueuer" not in chart
