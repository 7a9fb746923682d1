"""The Celery settings that gateway and worker must agree on. A message holds a job id and nothing else."""

from __future__ import annotations

from typing import Any

TASK_NAME = "enginesmith.build"
MEMORY_BROKER = "memory://"


def queue_name(target: str) -> str:
    return f"enginesmith.{target}"


def celery_settings(broker_url: str) -> dict[str, Any]:
    """Messages are acknowledged early and never prefetched: leases in SQL, not the broker, make a job safe."""
    in_memory = broker_url.startswith(MEMORY_BROKER)
    # Without these time limits, publishing to a frozen Redis blocks for good.
    redis_options = {"socket_timeout": 3, "socket_connect_timeout": 3, "max_retries": 0}
    return {
        "broker_url": broker_url,
        "broker_transport_options": {"polling_interval": 0.01} if in_memory else redis_options,
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "accept_content": ["json"],
        "task_ignore_result": True,
        "task_publish_retry": False,
        "worker_enable_remote_control": False,
    }
