import errno
import os
import socket
from dataclasses import replace

import httpx
import pytest

from enginesmith_server.blobs import local, s3
from enginesmith_server.blobs.service import open_store
from enginesmith_server.web.downloads import disposition
from enginesmith_shared.protocol.workers import PREFIX
from tests.gateway.harness import damage, ok, on_both_databases, on_both_stores, refused, sha256
from tests.support.servers import wait_until

DATA = bytes(range(256)) * 10_000
NAME = sha256(DATA)
on_s3 = pytest.mark.parametrize("store", ["s3"])


def download(service, name, **headers):
    return service.get(f"{PREFIX}/blobs/{name}", headers=headers, follow_redirects=True)


@on_both_databases
@on_both_stores
def test_a_blob_is_stored_only_under_its_own_hash(service):
    assert not service.has(NAME)
    refused(service.put(f"/v1/blobs/{NAME}", content=DATA[:-1]), 422, "hash_mismatch")
    assert not service.has(NAME)
    ok(service.put(f"/v1/blobs/{NAME}", content=iter([DATA[:5], DATA[5:]])))
    refused(service.put(f"/v1/blobs/{NAME}", content=b"other"), 422, "hash_mismatch")
    assert service.head(f"/v1/blobs/{NAME}").headers["content-length"] == str(len(DATA))
    assert download(service, NAME).content == DATA
    assert download(service, service.upload(b"")).content == b""


@on_both_stores
def test_a_download_can_be_resumed(service):
    service.upload(DATA)
    assert download(service, NAME, range="bytes=1000-").content == DATA[1000:]

    def direct(**headers):
        return service.get(f"{PREFIX}/blobs/{NAME}?redirect=false", headers=headers)

    for asked, part in [("5-9", DATA[5:10]), ("-3", DATA[-3:]), ("7-99999999", DATA[7:]), ("0-", DATA)]:
        response = direct(range=f"bytes={asked}")
        assert (response.status_code, response.content) == (206, part)
    assert direct(range="bytes=5-9").headers["content-range"] == f"bytes 5-9/{len(DATA)}"
    assert direct(range="bytes=5-9", **{"if-range": '"other"'}).content == DATA
    assert direct(range="lines=1-2").content == DATA
    refused(direct(range=f"bytes={len(DATA)}-"), 416, "invalid_range")


@on_s3
def test_a_presigned_upload_becomes_a_blob_once_it_is_checked(service):
    refused(service.post(f"/v1/blobs/{NAME}/complete"), 404, "not_found")
    ticket = ok(service.post(f"/v1/blobs/{NAME}/upload", json={"size": len(DATA)}))
    assert not httpx.put(ticket["url"], content=DATA[::-1], headers=ticket["headers"], trust_env=False).is_success
    assert httpx.put(ticket["url"], content=DATA, headers=ticket["headers"], trust_env=False).is_success
    assert not service.has(NAME)
    for _ in range(2):
        ok(service.post(f"/v1/blobs/{NAME}/complete"))
    assert download(service, NAME).content == DATA
    too_large = {"size": s3.SINGLE_PUT_BYTES + 1}
    assert ok(service.post(f"/v1/blobs/{NAME}/upload", json=too_large))["url"] is None


@on_s3
def test_a_wrong_body_that_the_store_took_never_becomes_a_blob(service, settings, minio):
    bucket = settings.store_url.split("/")[2]
    minio.client().put_object(Bucket=bucket, Key=f"team/incoming/{NAME}", Body=b"wrong")
    refused(service.post(f"/v1/blobs/{NAME}/complete"), 422, "hash_mismatch")
    assert not service.has(NAME)
    assert minio.client().list_objects_v2(Bucket=bucket)["KeyCount"] == 0


@on_s3
def test_the_bucket_is_created_and_addresses_are_signed_for_the_public_endpoint(settings, minio):
    public = f"http://localhost:{minio.port}"
    store = open_store(replace(settings, store_url="s3://made-on-demand", store_public_url=public))
    store.ping()
    assert store.download_url(NAME, "attachment").startswith(f"{public}/made-on-demand/blobs/")


def test_a_local_store_has_no_presigned_addresses(service):
    assert ok(service.post(f"/v1/blobs/{NAME}/upload", json={"size": 1}))["url"] is None


@on_both_stores
def test_a_damaged_blob_is_dropped_and_an_upload_heals_it(service):
    service.upload(DATA)
    ok(service.post(f"/v1/blobs/{NAME}/check"))
    damage(service, NAME)
    assert not service.has(NAME)
    assert service.gateway.blobs.store.stat(NAME) is None
    service.upload(DATA)
    assert download(service, NAME).content == DATA


def test_damage_that_leaves_no_trace_is_found_by_a_check(service):
    path = service.gateway.blobs.store.path(service.upload(DATA))
    before = path.stat()
    path.write_bytes(DATA[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert service.has(NAME)
    refused(service.post(f"/v1/blobs/{NAME}/check"), 404, "not_found")
    assert not service.has(NAME)


def test_sound_files_survive_a_restore_and_a_new_database(start, tmp_path):
    first = start()
    path = first.gateway.blobs.store.path(first.upload(DATA))
    os.utime(path, (0, 0))
    assert first.has(NAME)
    assert start(database_url=f"sqlite:///{tmp_path}/new.db").has(NAME)


def test_a_cut_upload_leaves_nothing(service, settings):
    staging = settings.home / "blobs" / "incoming"
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        head = f"PUT /v1/blobs/{NAME} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(DATA)}\r\n\r\n"
        connection.sendall(head.encode() + DATA[:-1])
        wait_until(lambda: list(staging.iterdir()), "the upload to begin")
    wait_until(lambda: not list(staging.iterdir()), "the upload to be discarded")
    assert not service.has(NAME)


def test_a_full_disk_is_said_and_leaves_nothing(service, settings, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    for module, name, value in [(local, "SPARE_BYTES", 1 << 60), (local.os, "fsync", no_space)]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, value)
            refused(service.put(f"/v1/blobs/{NAME}", content=DATA), 507, "storage_full")
        assert not service.has(NAME)
        assert not list((settings.home / "blobs" / "incoming").iterdir())
    assert service.has(service.upload(DATA))


def test_an_upload_over_the_limit_is_refused_however_it_comes(start):
    service = start(max_upload_bytes=1000)
    problem = refused(service.put(f"/v1/blobs/{NAME}", content=DATA), 413, "too_large")
    assert "1000 B" in problem["detail"] and "ENGINESMITH_MAX_UPLOAD_BYTES" in problem["hint"]
    refused(service.put(f"/v1/blobs/{NAME}", content=iter([DATA])), 413, "too_large")
    refused(service.post(f"/v1/blobs/{NAME}/upload", json={"size": 1001}), 413, "too_large")
    assert service.has(service.upload(DATA[:1000]))


@pytest.mark.parametrize(
    ("name", "plain", "full"),
    [
        ("resnet-50", "resnet-50", "resnet-50"),
        ('a"\r\nSet-Cookie: b', "a_Set-Cookie_b", "a_Set-Cookie_b"),
        ("../../etc/passwd", "etc_passwd", "etc_passwd"),
        ("café", "caf_", "caf%C3%A9"),
        ("\0\u202e", "bundle", "bundle"),
    ],
)
def test_download_names_are_safe_in_a_header_and_on_a_disk(name, plain, full):
    assert disposition(name, ".tgz") == f"attachment; filename=\"{plain}.tgz\"; filename*=UTF-8''{full}.tgz"
