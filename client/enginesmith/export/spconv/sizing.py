"""Choosing each strided layer's capacity by the user's options, and telling the user what was chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from enginesmith import terminal
from enginesmith.export.sources.extension import ExtensionOptions
from enginesmith.export.spconv.capacity import DEFAULT_HEADROOM, Calibration, Capacity, Chain, worst_case
from enginesmith.export.spconv.eager import Visit


@dataclass(frozen=True)
class Origin:
    """A list of voxels that the user's code made, named by the first layer that takes it."""

    layer: str
    shape: tuple[int, ...]
    fixed: bool
    """Whether its number of rows is the same in every run."""


@dataclass(frozen=True)
class _Choice:
    layer: str
    origin: Origin
    seen: int
    capacity: Capacity


class Sizing:
    def __init__(self, options: ExtensionOptions, runs: Sequence[Sequence[Visit]]) -> None:
        """`runs` has the visits of each sample, the example first."""
        self._options = options
        self._visits = [visit for visits in runs for visit in visits]
        self._calibrations: dict[Origin, Calibration] = {}
        self._choices: list[_Choice] = []

    def capacity(self, layer: str, origin: Origin, chain: Chain) -> Capacity:
        if origin not in self._calibrations:
            frames = [visit.coords for visit in self._visits_to(origin)]
            self._calibrations[origin] = Calibration(frames, thin=not origin.fixed)
        calibration, capacity = self._calibrations[origin], worst_case(chain)
        if not self._options.worst_case_capacity:
            capacity = calibration.fixed(chain, self._headroom) if origin.fixed else calibration.concave(chain)
        self._choices.append(_Choice(layer, origin, calibration.largest(chain), capacity))
        return capacity

    def remedy(self, origin: Origin) -> str:
        more = f"a larger --nnz-headroom than {self._headroom:g}, " if origin.fixed else ""
        return f"prepare again with {more}frames like this one in get_fwd_args(), or --worst-case-capacity"

    def report(self) -> list[str]:
        lines = []
        for origin in self._calibrations:
            seen = [len(visit.coords) for visit in self._visits_to(origin)]
            sizes = [max(seen)] if origin.fixed else sorted({min(seen), seen[0], max(seen)})
            rows = [
                [choice.layer, choice.seen, *map(choice.capacity.at, sizes)]
                for choice in self._choices
                if choice.origin == origin
            ]
            header = ["layer", "most seen", *(f"at {size}" for size in sizes)]
            lines.append(f"sparse capacities in rows, by the voxels that {origin.layer} takes ({self._method(origin)})")
            lines += [f"  {line}" for line in terminal.table(header, rows, right=range(1, len(header))).splitlines()]
        return lines

    def notices(self) -> list[str]:
        if self._options.nnz_headroom is not None and (reason := self._why_no_headroom()):
            return [f"--nnz-headroom does not apply, because {reason}"]
        return []

    @property
    def _headroom(self) -> float:
        return self._options.nnz_headroom or DEFAULT_HEADROOM

    def _visits_to(self, origin: Origin) -> list[Visit]:
        return [visit for visit in self._visits if (visit.layer, visit.grid.shape) == (origin.layer, origin.shape)]

    def _method(self, origin: Origin) -> str:
        if self._options.worst_case_capacity:
            return "worst case"
        return f"most seen times {self._headroom:g}" if origin.fixed else "calibrated"

    def _why_no_headroom(self) -> str | None:
        if not self._choices:
            return "the model has no strided sparse layer"
        if self._options.worst_case_capacity:
            return "--worst-case-capacity is set"
        if not any(origin.fixed for origin in self._calibrations):
            return "the number of voxels is dynamic: each capacity follows the input's size"
        return None
