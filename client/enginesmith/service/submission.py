"""Turning files into a job, with as little work as the service's cache allows."""

from __future__ import annotations

import uuid
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from enginesmith.service.digests import digest
from enginesmith.service.progress import Progress
from enginesmith_shared.errors import BuildError, InputError, ServiceError
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.protocol.blobs import Blob, is_stored, upload
from enginesmith_shared.protocol.connection import Connection
from enginesmith_shared.protocol.rest import Job, JobRequest
from enginesmith_shared.targets import parse_target

if TYPE_CHECKING:
    from enginesmith_shared.formats.onnx_files import OnnxFile

_SUBMIT_SECONDS = 180.0  # the gateway reads the model before it answers


class Submission:
    """A model, its samples and the options of a `JobRequest`.

    The cache is asked first, by hashes alone. Only a miss loads the ONNX libraries, checks the model and uploads it.
    """

    def __init__(self, onnx: Path, npz: Path | None, **options: Any) -> None:
        self._onnx = _blob(onnx)
        self._npz = _blob(npz) if npz else None
        try:
            self._request = JobRequest(onnx=self._onnx.sha256, npz=self._npz.sha256 if self._npz else None, **options)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{first['loc'][0]}: {first['msg']}", "see enginesmith compile --help") from error

    def send(self, connection: Connection, progress: Progress) -> Job:
        try:
            job = self._from_cache(connection)
        except ServiceError:
            _ = self._signature  # a fault in the user's own files is the more useful thing to hear of
            raise
        except BuildError:
            self._require_support(connection)  # and so is a model that no worker would build
            raise
        if job:
            return job
        self._require_support(connection)
        self._upload(connection, progress)
        try:
            return self._post(connection)
        except InputError as error:
            if error.code != "blobs_missing":
                raise
        self._upload(connection, progress)  # the gateway has just found one of them damaged, or too old to keep
        return self._post(connection)

    def _from_cache(self, connection: Connection) -> Job | None:
        """The job for a cache hit, or None.

        A model with weight files misses at first, since nothing was ever built from its ONNX without them.
        """
        if not self._request.external_data and (job := self._if_cached(connection)):
            return job
        if not self._weights:
            return None
        hashes = {location: blob.sha256 for location, blob in self._weights.items()}
        self._request = self._request.model_copy(update={"external_data": hashes})
        return self._if_cached(connection)

    def _if_cached(self, connection: Connection) -> Job | None:
        try:
            return self._post(connection, cached_only=True)
        except InputError as error:
            if error.code != "not_cached":
                raise
        return None

    def _post(self, connection: Connection, *, cached_only: bool = False) -> Job:
        request = self._request.model_copy(update={"cached_only": cached_only})
        options: dict[str, Any] = {} if cached_only else {"seconds": _SUBMIT_SECONDS}
        # Every retry of this request carries the same key, so a lost answer makes no second job.
        answer = connection.request(
            "POST", "/v1/jobs", request, headers={"Idempotency-Key": uuid.uuid4().hex}, **options
        )
        return connection.parse(Job, answer)

    def _upload(self, connection: Connection, progress: Progress) -> None:
        def report(blob: Blob, done: int) -> None:
            progress.transfer(f"upload {blob.path.name}", done, blob.size)

        for blob in (self._onnx, *self._weights.values(), self._npz):
            if blob and not is_stored(connection, blob):
                upload(connection, blob, partial(report, blob))

    def _require_support(self, connection: Connection) -> None:
        """Refuse before the upload what the fleet cannot build.

        The gateway has the last word, since its release may lower more than this one. It is asked only about a model
        that this release refuses, and is sent the graph without its weights.
        """
        from enginesmith_shared.analysis.support.check import check_support
        from enginesmith_shared.formats.onnx_files import outline_bytes
        from enginesmith_shared.formats.stamp import Stamp, write_stamp

        model, request = self._outline.model, self._request
        refusal = check_support(model, parse_target(request.target), request.precision, self._signature).refusal()
        if refusal is None:
            return
        metadata: dict[str, str] = {}
        write_stamp(metadata, Stamp(**dict(self._signature), model_id=request.onnx))
        answer = connection.request(
            "POST",
            "/v1/support",
            params={"target": request.target, "precision": request.precision},
            content=outline_bytes(model, metadata),
            allow=(404, 413),  # a graph that is too large to ask about is judged once it is uploaded
            seconds=_SUBMIT_SECONDS,
        )
        if answer.status_code == 404:  # release 0.1, which lowers nothing that this one does not
            raise refusal

    @cached_property
    def _signature(self) -> Signature:
        """Raises `InputError` if the model and the npz do not fit each other."""
        from enginesmith_shared.formats.graph_signature import resolve_model

        return resolve_model(self._outline, self._npz.path if self._npz else None).signature

    @cached_property
    def _outline(self) -> OnnxFile:
        from enginesmith_shared.formats.onnx_files import load_onnx

        return load_onnx(self._onnx.path, weights=False)

    @cached_property
    def _weights(self) -> dict[str, Blob]:
        return {location: _blob(path) for location, path in self._outline.external.items()}


def _blob(path: Path) -> Blob:
    return Blob(path, digest(path), path.stat().st_size)
