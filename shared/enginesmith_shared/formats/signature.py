"""What an engine takes and gives: inputs, outputs, ranges and the checks that go with them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeVar

from pydantic import Field, model_validator

from enginesmith_shared.errors import InputError, InvalidShapeError, did_you_mean
from enginesmith_shared.formats.records import Record

Shapes = Mapping[str, Sequence[int]]
MAX_SIZE = 2**31 - 1


class Range(Record):
    """The sizes one symbol may take. `opt` is set only where the user pinned the tuned size."""

    min: int = Field(ge=0)
    opt: int | None = None
    max: int = Field(le=MAX_SIZE)

    @model_validator(mode="after")
    def _ordered(self) -> Range:
        if not self.min <= (self.min if self.opt is None else self.opt) <= self.max:
            raise ValueError(f"the range {self} is not ordered")
        return self

    def __contains__(self, size: int) -> bool:
        return self.min <= size <= self.max

    def __str__(self) -> str:
        return "..".join(str(size) for size in (self.min, self.opt, self.max) if size is not None)


class Step(Record):
    """Only sizes that leave one of `remainders` when divided by `step` can run."""

    step: int = Field(default=1, ge=1)
    remainders: tuple[int, ...] = Field(default=(0,), min_length=1)

    def __contains__(self, size: int) -> bool:
        return size % self.step in self.remainders

    def __str__(self) -> str:
        if self.remainders == (0,):
            return f"multiples of {self.step}"
        return f"sizes that leave {' or '.join(map(str, self.remainders))} when divided by {self.step}"

    def nearest(self, size: int, within: Range) -> int:
        """The valid size in `within` that is closest to `size`."""
        size = min(max(size, within.min), within.max)
        near = (size + sign * distance for distance in range(self.step) for sign in (-1, 1))
        return next((other for other in near if other in self and other in within), size)


class ValueRange(Record):
    """Bounds, element by element, on an integer input whose values set a shape."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


class InputSpec(Record):
    name: str
    dtype: str
    """A NumPy name, such as `float32`."""
    shape: tuple[int | str, ...]
    """A size for a fixed axis, a symbol for a free one."""
    example_shape: tuple[int, ...]
    cast_from: str | None = None
    """The type that the source model took, where it was narrowed. Arrays of that type are cast on the way in."""
    values: ValueRange | None = None
    value_bounds: tuple[int | float, int | float] | None = None
    """The least and the greatest value that the user says it takes. They are probed, and not enforced at run time."""


class OutputSpec(Record):
    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None = None
    """For people to read; the engine itself reports true sizes. None stands for unknown."""
    rows_from: str | None = None
    """A hidden one-element output that holds the true length of axis 0. The rows after it are padding."""


class Check(Record):
    """A hidden output of two integers, (count, limit). A run in which count exceeds limit has no valid result."""

    output: str
    kind: Literal["capacity", "value"]
    """Whether it raises `CapacityExceededError` or `InvalidValueError`."""
    message: str
    """`{count}` and `{limit}` are replaced by the two integers."""
    hint: str


class Dim(Record):
    """One axis of one input. All three sizes are equal for a fixed axis, which has no symbol."""

    min: int
    opt: int
    max: int
    symbol: str | None = None
    step: Step | None = None


class InputRange(Record):
    """An input as `inspect` and a job's JSON show it."""

    name: str
    dtype: str
    dims: tuple[Dim, ...]


S = TypeVar("S", bound="Signature")


class Signature(Record):
    inputs: tuple[InputSpec, ...]
    outputs: tuple[OutputSpec, ...]
    """What the user gets. The graph may have more: those named by `checks` and `rows_from`."""
    profiles: tuple[dict[str, Range], ...] = Field(default=({},), min_length=1)
    """Each profile gives every symbol a range. A static model has one, empty."""
    steps: dict[str, Step] = Field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    """In the order they are tested; the first that fails is raised."""

    @model_validator(mode="after")
    def _consistent(self: S) -> S:
        if any(len(spec.shape) != len(spec.example_shape) for spec in self.inputs):
            raise ValueError("an input and its example differ in rank")
        symbols = {axis for spec in self.inputs for axis in spec.shape if isinstance(axis, str)}
        if any(set(profile) != symbols for profile in self.profiles):
            raise ValueError("each profile must give a range to exactly the symbols that the inputs use")
        return self

    @property
    def example_shapes(self) -> dict[str, tuple[int, ...]]:
        return {spec.name: spec.example_shape for spec in self.inputs}

    def signature(self) -> Signature:
        """The signature alone, without the fields that a subclass adds."""
        return Signature(**{name: getattr(self, name) for name in Signature.model_fields})

    def with_example(self: S, shapes: Shapes) -> S:
        """A copy whose unpinned axes are tuned for `shapes`."""
        inputs = tuple(spec.model_copy(update={"example_shape": tuple(shapes[spec.name])}) for spec in self.inputs)
        return self.model_copy(update={"inputs": inputs})

    def index_of(self, input: int | str) -> int:
        return input_index([spec.name for spec in self.inputs], input)

    def range_of(self, symbol: str, profile: int | None = None) -> Range:
        """A symbol's bounds in one profile or over all of them, with the tuned size filled in."""
        ranges = [each[symbol] for each in self._chosen(profile)]
        example = self.sizes_of(self.example_shapes)[symbol]
        home = next((each for each in ranges if example in each), ranges[0])
        opt = self.steps.get(symbol, Step()).nearest(example, home) if home.opt is None else home.opt
        return Range(min=min(each.min for each in ranges), opt=opt, max=max(each.max for each in ranges))

    def sizes_at(self, point: Literal["min", "opt", "max"], profile: int | None = None) -> dict[str, int]:
        return {symbol: getattr(self.range_of(symbol, profile), point) for symbol in self._chosen(profile)[0]}

    def sizes_of(self, shapes: Shapes) -> dict[str, int]:
        """The size that each symbol has in `shapes`, unchecked."""
        pairs = (pair for spec in self.inputs for pair in zip(spec.shape, shapes[spec.name], strict=True))
        return {axis: size for axis, size in pairs if isinstance(axis, str)}

    def shapes_for(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        return {
            spec.name: tuple(sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)
            for spec in self.inputs
        }

    def input_ranges(self, profile: int | None = None) -> tuple[InputRange, ...]:
        low, tuned, high = (self.shapes_for(self.sizes_at(point, profile)) for point in ("min", "opt", "max"))

        def dim(name: str, index: int, axis: int | str) -> Dim:
            symbol = axis if isinstance(axis, str) else None
            step = self.steps.get(symbol) if symbol else None
            return Dim(min=low[name][index], opt=tuned[name][index], max=high[name][index], symbol=symbol, step=step)

        return tuple(
            InputRange(name=spec.name, dtype=spec.dtype, dims=tuple(dim(spec.name, *p) for p in enumerate(spec.shape)))
            for spec in self.inputs
        )

    def input_dims_range(self, input: int | str, profile: int | None = None) -> list[tuple[int, int]]:
        return [(dim.min, dim.max) for dim in self.input_ranges(profile)[self.index_of(input)].dims]

    def check_shapes(self, shapes: Shapes) -> int:
        """The first profile that takes `shapes`; raises `InvalidShapeError`, naming the axis, if none does."""
        seen: dict[str, tuple[str, int]] = {}
        for index, spec in enumerate(self.inputs):
            shape = shapes[spec.name]
            if len(shape) != len(spec.shape):
                raise InvalidShapeError(
                    f"input {index} ({spec.name}) has rank {len(shape)}, shape {list(shape)}; "
                    f"expected rank {len(spec.shape)}",
                    f"pass an array of shape [{', '.join(map(str, spec.shape))}]",
                )
            for dim, (axis, size) in enumerate(zip(spec.shape, shape, strict=True)):
                where = axis_label(index, spec.name, dim)
                self._check_size(where, axis, size)
                if isinstance(axis, str):
                    first, first_size = seen.setdefault(axis, (where, size))
                    if size != first_size:
                        raise InvalidShapeError(
                            f"{where}: size {size} differs from size {first_size} of {first}, and both are @{axis}",
                            "axes that share a symbol must be equal; give them different symbols to vary them apart",
                        )
        for number, profile in enumerate(self.profiles):
            if all(size in profile[symbol] for symbol, (_, size) in seen.items()):
                return number
        raise InvalidShapeError(
            f"no profile takes {describe_sizes(self.sizes_of(shapes))}",
            "the profiles are " + "; ".join(describe_sizes(profile) for profile in self.profiles),
        )

    def _chosen(self, profile: int | None) -> Sequence[dict[str, Range]]:
        if profile is None:
            return self.profiles
        if not 0 <= profile < len(self.profiles):
            raise InputError(f"there is no profile {profile}", f"the profiles are 0..{len(self.profiles) - 1}")
        return [self.profiles[profile]]

    def _check_size(self, where: str, axis: int | str, size: int) -> None:
        if isinstance(axis, int):
            if size != axis:
                raise InvalidShapeError(
                    f"{where}: size {size}, but the axis is fixed at {axis}",
                    "pass that size, or free the axis with --dynamic-dim at prepare",
                )
            return
        bounds = Range(min=min(p[axis].min for p in self.profiles), max=max(p[axis].max for p in self.profiles))
        if size not in bounds:
            raise InvalidShapeError(
                f"{where}: size {size} is outside the range {bounds}",
                "pass a size in the range, or prepare again with a wider --dynamic-dim",
            )
        step = self.steps.get(axis)
        if step and size not in step:
            raise InvalidShapeError(
                f"{where}: size {size} cannot run; in {bounds} the model takes only {step}",
                f"pad or crop to a valid size, such as {step.nearest(size, bounds)}",
            )


def input_index(names: Sequence[str], input: int | str) -> int:
    """The position of an input that is given by position or by name."""
    if isinstance(input, str) and input in names:
        return names.index(input)
    if not isinstance(input, str) and 0 <= input < len(names):
        return input
    listing = ", ".join(f"{index} ({name})" for index, name in enumerate(names)) or "none"
    raise InputError(f"there is no input {input!r}", f"{did_you_mean(str(input), names)}the inputs are {listing}")


def axis_label(index: int, name: str, dim: int) -> str:
    """How every message names an axis."""
    return f"input {index} ({name}), axis {index}:{dim}"


def describe_sizes(sizes: Mapping[str, object]) -> str:
    return ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())


def describe_shape(shape: Iterable[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def describe_shapes(shapes: Shapes) -> str:
    return ", ".join(f"{name} {describe_shape(shape)}" for name, shape in shapes.items())
