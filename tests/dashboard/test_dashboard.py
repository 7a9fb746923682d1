import re

import httpx
import pytest
from playwright.sync_api import expect

from enginesmith import verify
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.ranges import Step
from enginesmith_shared.formats.stamp import Stamp, write_stamp
from tests.runtime.bundles import decoding
from tests.support.fleet import Fleet, scripted_model, submit

TAGS = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.gateway()
        yield fleet


def state(page):
    return page.locator(".state .badge")


def test_a_job_goes_from_queued_to_succeeded_without_a_reload(page, tmp_path, redis):
    with Fleet(tmp_path, broker_url=redis.url) as fleet:
        fleet.gateway()
        page.goto(fleet.url)
        for nothing in ("No jobs yet", "No workers", "No failures"):
            expect(page.get_by_text(nothing)).to_be_visible()
        page.evaluate("window.neverReloaded = true")

        model = scripted_model(tmp_path / "model", hold=True)
        submit(fleet.client(), model, name="lidar", wait_for_worker=True)
        page.get_by_role("link", name="lidar").click()
        expect(state(page)).to_have_text("queued")
        expect(page.get_by_text("N 1..64").first).to_be_visible()
        fleet.worker("--target", "cpu")
        expect(state(page)).to_have_text("running")
        model.wait_for_start()
        expect(page.get_by_role("log")).not_to_be_empty()
        model.release()
        expect(state(page)).to_have_text("succeeded")

        job = fleet.client().jobs()[0]
        expect(page.get_by_role("log")).to_contain_text(list(fleet.client().logs(job.id))[-1])
        expect(page.locator(".plot circle")).to_have_count(4)
        expect(page.locator("section", has_text="Slowest layers").locator("tbody tr").first).to_be_visible()
        assert page.evaluate("window.neverReloaded")
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_role("row").filter(has_text="idle")).to_contain_text("worker-0")


def test_cancel_and_retry_by_keyboard(page, fleet, tmp_path):
    model = scripted_model(tmp_path, hold=True)
    job = submit(fleet.client(), model)
    page.goto(f"{fleet.url}/#/jobs/{job.id}")
    expect(state(page)).to_have_text("running")
    page.get_by_role("button", name="Cancel").press("Enter")
    expect(state(page)).to_have_text("cancelled")
    assert fleet.client().job(job.id).state == "cancelled"
    model.release()
    page.get_by_role("button", name="Retry").press("Enter")
    expect(state(page)).to_have_text("succeeded")
    assert job.id not in page.url


def test_a_name_with_tags_is_text_in_every_view(page, fleet, tmp_path):
    job = submit(fleet.client(), scripted_model(tmp_path), name=TAGS, wait=True)
    page.set_viewport_size({"width": 360, "height": 700})
    for view in ("", "jobs", f"jobs/{job.id}"):
        page.goto(f"{fleet.url}/#/{view}")
        expect(page.get_by_text(TAGS, exact=True)).to_be_visible()
        expect(page.locator("main img, main b")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_search_filter_and_paging(page, fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path)
    for number in range(27):
        submit(client, model, name=f"paged no{number:02}", wait=True)
    rows = page.locator("tbody tr")
    page.goto(f"{fleet.url}/#/jobs?q=paged")
    expect(rows).to_have_count(25)
    page.get_by_role("link", name="Older").click()
    expect(rows).to_have_text([re.compile("paged no01"), re.compile("paged no00")])
    page.get_by_label("Search").fill("paged no13")
    expect(rows).to_have_text([re.compile("paged no13")])
    page.get_by_label("State").select_option("failed")
    expect(page.get_by_text("No jobs match")).to_be_visible()
    page.reload()
    expect(page.get_by_label("State")).to_have_value("failed")


def test_an_unknown_job_and_the_theme(page, fleet):
    page.goto(f"{fleet.url}/#/jobs/nothing")
    expect(page.get_by_text("Not found", exact=True)).to_be_visible()
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="dark theme").click()
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_sign_in_download_and_an_outage(page, tmp_path):
    with Fleet(tmp_path) as fleet:
        gateway = fleet.gateway()
        token = fleet.run("token", "create", "--role", "submit", home=fleet.home).stdout.strip()
        model = scripted_model(tmp_path / "model")
        job = submit(fleet.client(token), model, wait=True)

        page.goto(f"{fleet.url}/#/jobs/{job.id}")
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That token was refused")).to_be_visible()
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert verify(model.reference, download.value.path()).passed

        page.get_by_role("link", name="Overview").click()
        gateway.kill()
        expect(page.get_by_role("alert")).to_contain_text("not answering")
        gateway.start()
        expect(page.locator("#outage")).to_be_hidden()


def test_related_axes_an_unchecked_range_and_a_withdrawn_target(page, tmp_path):
    model = decoding(steps={"B": Step(step=2)}, unchecked=True)
    write_stamp(model.graph.metadata_props, Stamp(**dict(model.signature), model_id="0" * 64))
    save_onnx(model.graph, onnx := tmp_path / "decoder.onnx")
    with Fleet(tmp_path) as fleet:
        fleet.gateway()
        job = fleet.client().compile(onnx, arch_spec="sm_87", wait=False, wait_for_worker=True)
        shown = fleet.run("jobs", "show", job.id).stdout
        assert all(text in shown for text in ("@P+S]", "@B (multiples of 2)", "range    unchecked: "))
        page.goto(f"{fleet.url}/#/jobs/{job.id}")
        for text in ("= P+S", "multiples of 2", "Unchecked. Prepare took this range as given"):
            expect(page.locator("section", has_text="Input ranges")).to_contain_text(text)

        announcement = {"name": "w", "version": "1", "targets": [], "withdrawn": [{"target": "sm_87", "reason": TAGS}]}
        httpx.post(f"{fleet.url}/internal/v1/workers/announce", json=announcement, trust_env=False).raise_for_status()
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_role("row").filter(has_text="GPU unusable")).to_contain_text(f"Withdrew sm_87: {TAGS}")
