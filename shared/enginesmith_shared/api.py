"""A released import path that builder plug-ins use. The definitions are in `protocol`."""

from enginesmith_shared.protocol.fleet import WorkerTarget
from enginesmith_shared.protocol.rest import Job, JobState

__all__ = ["Job", "JobState", "WorkerTarget"]
