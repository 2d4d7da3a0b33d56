"""A worker whose handler uses Django's ORM. From this folder, with PGHOST and the like set:

psql -c 'CREATE TABLE shop_shipment (order_id bigint PRIMARY KEY)'
nexus-trio consume django_worker:worker
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import django
from django.conf import settings
from django.db import close_old_connections, models, reset_queries
from messages import QUEUE, OrderPlaced

from nexus_trio import HandlerContext, Worker

# A real project sets DJANGO_SETTINGS_MODULE, and imports its models after `django.setup()`.
settings.configure(
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": os.environ.get("PGDATABASE", "postgres"),
            "CONN_MAX_AGE": 600,
            "CONN_HEALTH_CHECKS": True,
        }
    }
)
django.setup()


class Shipment(models.Model):
    order_id = models.BigIntegerField(primary_key=True)

    class Meta:
        app_label = "shop"


@contextmanager
def like_a_request(message: object, ctx: HandlerContext) -> Iterator[None]:
    """What Django does around each request. It runs in the thread of a `def` handler."""
    reset_queries()
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()


worker = Worker(QUEUE, middleware=[like_a_request])


@worker.handler(concurrency=4)
def ship(order: OrderPlaced) -> None:
    Shipment.objects.get_or_create(order_id=order.order_id)  # a message may come twice
