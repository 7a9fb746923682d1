import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from enginesmith_server import changes
from tests.gateway.harness import on_both_databases

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


@on_both_databases
def test_schemathesis_finds_no_server_error(service, worker, monkeypatch):
    monkeypatch.setattr(changes, "MAX_WAIT_SECONDS", 0.01)
    real = service.request_for()
    job_ids = [service.built(worker)["id"], service.submit(cache=False)["id"]]
    schema = schemathesis.openapi.from_url(f"{service.base_url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 20

    for operation in operations:
        valid, invalid = (operation.as_strategy(generation_mode=mode) for mode in GenerationMode)

        @settings(max_examples=10)
        @given(valid | invalid, st.sampled_from([None, *job_ids]))
        def check(case, job_id):
            # Made-up ids and hashes would all stop at a 404, so some cases get real ones.
            if job_id and "id" in case.path_parameters:
                case.path_parameters["id"] = job_id
            if job_id and case.path == "/v1/jobs" and isinstance(case.body, dict):
                case.body |= real
            case.call_and_validate(checks=CHECKS)

        check()
