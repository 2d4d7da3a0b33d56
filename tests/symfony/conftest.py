import os
import uuid

import pytest

from tests.support.servers import Unavailable
from tests.support.symfony import Symfony


@pytest.fixture(scope="session")
def symfony():
    try:
        return Symfony()
    except Unavailable as reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


@pytest.fixture(params=["redis", "amqp"])
def dsn(request, symfony):
    """A fresh queue. Both sides are given this very text."""
    name = f"q{uuid.uuid4().hex[:12]}"
    if request.param == "redis":
        return f"redis://{request.getfixturevalue('redis_server').address}/{name}"
    return f"amqp://guest:guest@{request.getfixturevalue('rabbitmq').address}/%2f/{name}"
