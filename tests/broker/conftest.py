import contextlib

import pytest

from tests.broker.site import Site
from tideturn.devkafka.broker import HOST, free_port, local_broker


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    port = free_port()
    with local_broker(port, tmp_path_factory.mktemp("kafka")):
        yield f"{HOST}:{port}"


@pytest.fixture
def site(broker, tmp_path):
    with contextlib.closing(Site(broker, tmp_path)) as site:
        yield site
