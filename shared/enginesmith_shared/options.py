"""The build options. Flags, Python keywords, TOML keys, the cache key and the reference table come from the fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_origin

from pydantic import Field, ValidationError

from enginesmith_shared.backends import BACKENDS, Backend
from enginesmith_shared.errors import BuildError, InputError
from enginesmith_shared.formats.records import Record
from enginesmith_shared.precisions import PRECISIONS, Precision, parse_precision, precisions_of
from enginesmith_shared.system.sizes import parse_bytes
from enginesmith_shared.targets import parse_target


@dataclass(frozen=True)
class Option:
    """What is declared of an option, beside its name, type and default."""

    help: str
    metavar: str | None = None
    backends: tuple[Backend, ...] = ()
    """For an option that a builder applies, the backends that have a setter for it. Others refuse it."""
    changes_engine: bool = True
    """False for one that changes only what else the bundle holds."""
    parse: Callable[[str], Any] | None = None
    """Reads the value as people type it."""
    keyword: str | None = None
    """Its name as a flag and in Python, where that is not the field's."""


_TENSORRT: tuple[Backend, ...] = ("tensorrt", "rtx")


class BuildOptions(Record):
    """A default means "as without the option", and never changes: it is not sent, and not part of the cache key."""

    target: Annotated[
        str,
        Option(
            "cpu, rtx, rtx-sm_89, sm_87, orin, h100, sm_87-trt10.3, ...",
            "TARGET",
            parse=lambda text: str(parse_target(text)),
            keyword="arch_spec",
        ),
    ]
    precision: Annotated[Precision, Option(f"One of {', '.join(PRECISIONS)}.", "P", parse=parse_precision)] = "fp32"
    keep_fp32: Annotated[tuple[str, ...], Option("Keep the nodes that match this in fp32. Repeatable.", "PATTERN")] = ()
    io_precision: Annotated[
        Literal["fp32", "fp16"], Option("With fp16, float inputs, outputs and state are fp16 too.", "P")
    ] = "fp32"
    benchmark: Annotated[bool, Option("Time the engine on every sample.", changes_engine=False)] = True
    profile_layers: Annotated[bool, Option("Time each layer.", changes_engine=False)] = True
    keep_onnx: Annotated[bool, Option("Add the graph that the builder was given.", changes_engine=False)] = False
    workspace: Annotated[
        int | None,
        Field(ge=1, lt=2**62),
        Option(
            "The most scratch memory that a layer may use, such as 2GiB.",
            "SIZE",
            _TENSORRT,
            parse=lambda text: parse_bytes(text, "--workspace"),
        ),
    ] = None
    tf32: Annotated[bool, Option("Let fp32 products round to TF32's 10-bit mantissa.", backends=_TENSORRT)] = False
    device: Annotated[
        str | None,
        Field(max_length=300, pattern=r"^[ -~]*[0-9A-Za-z][ -~]*$"),
        Option("Use only this GPU model: words of a device that enginesmith targets lists, such as L4.", "NAME"),
    ] = None

    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = {name: getattr(self, name) for name in OPTIONS}
        return {name: value for name, value in values.items() if value != BuildOptions.model_fields[name].default}

    def require_supported(self) -> None:
        """Raise `BuildError` for a precision or an option that the target does not have."""
        target = parse_target(self.target)
        if self.precision not in (buildable := precisions_of(target)):
            raise BuildError(
                f"the target {target} cannot build {self.precision}: it has no arithmetic in that type",
                f"pass --precision {' or '.join(buildable)}, "
                f"or a target of sm_{PRECISIONS[self.precision].first_sm} or later",
                code="unsupported_precision",
            )
        if self.io_precision == "fp16" and self.precision != "fp16":
            raise BuildError(
                f"--io-precision fp16 needs --precision fp16, and this is {self.precision}",
                "add --precision fp16, or leave it out",
                code="unsupported_option",
            )
        for name in self.given():
            if (backends := OPTIONS[name].backends) and target.backend not in backends:
                raise BuildError(
                    f"the target {target} has no option {flag_of(name)} ({name})",
                    f"leave it out, or compile for {' or '.join(BACKENDS[each].product for each in backends)}",
                    code="unsupported_option",
                )


OPTIONS: dict[str, Option] = {
    name: next(each for each in field.metadata if isinstance(each, Option))
    for name, field in BuildOptions.model_fields.items()
}


def keyword_of(name: str) -> str:
    return OPTIONS[name].keyword or name


def flag_of(name: str) -> str:
    return "--" + keyword_of(name).replace("_", "-")


def is_repeatable(name: str) -> bool:
    return get_origin(BuildOptions.model_fields[name].annotation) is tuple


def parse_options(keywords: Mapping[str, Any], *, strict: bool = False) -> BuildOptions:
    """The options from values as people give them, by keyword. With `strict`, "yes" is no bool and "3" no number."""
    names = {keyword_of(name): name for name in OPTIONS}
    values = {}
    for keyword, value in keywords.items():
        if keyword not in names:
            raise TypeError(f"there is no build option {keyword!r}")
        name = names[keyword]
        if isinstance(value, str) and (parse := OPTIONS[name].parse):
            value = parse(value)
        elif is_repeatable(name) and isinstance(value, str | list):
            value = (value,) if isinstance(value, str) else tuple(value)
        values[name] = value
    try:
        return BuildOptions.model_validate(values, strict=strict)
    except ValidationError as error:
        first = error.errors()[0]
        keyword = keyword_of(str(first["loc"][0]))
        if first["type"] == "missing":
            raise TypeError(f"the build option {keyword!r} is required") from None
        raise InputError(
            f"{keyword} = {keywords[keyword]!r}: {first['msg']}", f"correct the value of {keyword}"
        ) from error
