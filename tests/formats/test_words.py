import pytest

from enginesmith_shared.errors import InputError
from enginesmith_shared.precisions import parse_precision
from enginesmith_shared.system.sizes import parse_bytes
from enginesmith_shared.targets import parse_target


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("CPU", "cpu"),
        ("sm86", "sm_86"),
        (" SM-120 ", "sm_120"),
        ("Orin-TRT10.3", "sm_87-trt10.3"),
        ("rtx_sm89", "rtx-sm_89"),
        ("h100", "sm_90"),
    ],
)
def test_targets_as_people_type_them(typed, name):
    assert str(parse_target(typed)) == name
    assert parse_target(name) == parse_target(typed)


@pytest.mark.parametrize("typed", ["", "tpu", "sm_12", "rtx-sm_87", "rtx-orin", "sm_86-trt8", "cpu-trt10"])
def test_an_unknown_target_lists_the_known_ones(typed):
    with pytest.raises(InputError, match=r"cpu, rtx, .*sm_90.*a100"):
        parse_target(typed)


def test_precisions_as_people_type_them():
    assert [parse_precision(typed) for typed in ("FP16", "bfloat16", " Int8")] == ["fp16", "bf16", "int8"]
    with pytest.raises(InputError, match="fp32, fp16, bf16, int8, fp8, int4"):
        parse_precision("fp4")


def test_sizes_as_people_type_them():
    assert [parse_bytes(typed, "") for typed in ("2GiB", "1.5 mb", "2G", "100")] == [2**31, 1_500_000, 2 * 10**9, 100]
