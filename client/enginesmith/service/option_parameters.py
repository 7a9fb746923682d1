"""Giving a function that takes `**options` one named parameter for each build option."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from enginesmith_shared.options import OPTIONS, BuildOptions, keyword_of

F = TypeVar("F", bound=Callable[..., Any])


def with_option_parameters(annotate: Callable[[str], Any] | None = None) -> Callable[[F], F]:
    """A decorator that sets the signature which `help` and Typer read. `annotate` gives each option's annotation."""

    def parameter(name: str) -> inspect.Parameter:
        field = BuildOptions.model_fields[name]
        return inspect.Parameter(
            keyword_of(name),
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else field.default,
            annotation=annotate(name) if annotate else field.annotation,
        )

    def decorate(function: F) -> F:
        *own, _ = inspect.signature(function).parameters.values()
        positional = [each for each in own if each.kind is not each.KEYWORD_ONLY]
        parameters = [*positional, *map(parameter, OPTIONS), *own[len(positional) :]]
        function.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate
