import pytest

from tests.support.fleet import Fleet
from tests.support.servers import Redis


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    with Redis() as redis, Fleet(tmp_path_factory.mktemp("fleet"), broker_url=redis.url, lease_seconds=4) as fleet:
        fleet.redis = redis
        fleet.gateway()
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    """Redis and a gateway, which a module's tests share, with leases of 4 s. Each test starts its own workers."""
    yield shared_fleet
    for worker in shared_fleet.workers:
        worker.kill()
    client = shared_fleet.client()
    for job in client.jobs():
        if not job.state.finished:
            client.cancel(job.id)
