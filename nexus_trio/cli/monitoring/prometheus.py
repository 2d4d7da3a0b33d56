"""Metrics in Prometheus's text format, named as its OpenTelemetry receiver would name them."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping

from ...worker.metrics import BUCKETS, OLDEST_AGE, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SUFFIX = {"counter": "_total", "gauge": "", "histogram": "_seconds"}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def render(metrics: Iterable[Metric]) -> str:
    by_name, lines = operator.attrgetter("name"), []
    for _, family in itertools.groupby(sorted(metrics, key=by_name), by_name):
        first, *others = family
        suffix = "_seconds" if first.name == OLDEST_AGE else _SUFFIX[first.kind]
        name = first.name.replace(".", "_") + suffix
        lines += [f"# HELP {name} {first.description}", f"# TYPE {name} {first.kind}"]
        for metric in (first, *others):
            lines += _samples(name, metric)
    return "".join(f"{line}\n" for line in lines)


def _samples(name: str, metric: Metric) -> Iterator[str]:
    labels = metric.attributes
    if metric.kind != "histogram":
        yield f"{name}{_labels(labels)} {metric.value}"
        return
    for bound, count in zip([*BUCKETS, "+Inf"], itertools.accumulate(metric.buckets), strict=True):
        yield f"{name}_bucket{_labels({**labels, 'le': str(bound)})} {count}"
    yield f"{name}_sum{_labels(labels)} {metric.value}"
    yield f"{name}_count{_labels(labels)} {sum(metric.buckets)}"


def _labels(attributes: Mapping[str, str]) -> str:
    pairs = (f'{k.replace(".", "_")}="{v.translate(_ESCAPES)}"' for k, v in attributes.items())
    return f"{{{','.join(pairs)}}}" if attributes else ""
