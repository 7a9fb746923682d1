"""A released import path that builder plug-ins use. The definitions are in `protocol.rest`."""

from enginesmith_shared.protocol.rest import Job, JobState, WorkerTarget

__all__ = ["Job", "JobState", "WorkerTarget"]
