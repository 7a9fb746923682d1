"""The public surface as data. `python -m tests.compatibility.surface` records it in `surface.json`."""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

from pydantic import BaseModel

import enginesmith
import enginesmith.analysis
from enginesmith.cli import COMMANDS, load_command
from enginesmith.export.api import PrepareResult
from enginesmith.verification.report import SampleResult, VerifyReport
from enginesmith_server.app import create_app
from enginesmith_server.settings import Settings

RECORD = Path(__file__).with_name("surface.json")


def call(function):
    """Names, kinds and defaults. Annotations and callables are left out, since their text is not the interface."""
    parameters = [
        each.replace(annotation=each.empty, default=... if inspect.isfunction(each.default) else each.default)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def describe(thing):
    if not inspect.isclass(thing):
        return call(thing) if callable(thing) else type(thing).__name__
    if issubclass(thing, Exception):
        return " ".join([thing.code, *(base.__name__ for base in thing.__bases__)])
    if issubclass(thing, BaseModel):
        return list(thing.model_fields)
    if dataclasses.is_dataclass(thing):
        return [field.name for field in dataclasses.fields(thing)]
    members = {name: each for name, each in vars(thing).items() if name == "__init__" or not name.startswith("_")}
    return {name: call(each) if callable(each) else "attribute" for name, each in members.items()}


def python():
    modules = (enginesmith, enginesmith.analysis)
    exports = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    results = {kind.__name__: kind for kind in (PrepareResult, SampleResult, VerifyReport)}
    return {name: describe(thing) for name, thing in (exports | results).items()}


def commands():
    """Every command that runs, by the words that call it."""
    found = {}
    for name in COMMANDS:
        command = load_command(name)
        subcommands = getattr(command, "commands", None)
        found |= {f"{name} {sub}": each for sub, each in subcommands.items()} if subcommands else {name: command}
    return found


def flags(command):
    return ["/".join(each.opts + each.secondary_opts) + " (required)" * each.required for each in command.params]


def without_prose(schema):
    if isinstance(schema, list):
        return [without_prose(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    prose = {key for key in ("description", "summary", "title") if isinstance(schema.get(key), str)}
    return {key: without_prose(value) for key, value in schema.items() if key not in prose}


def rest():
    with tempfile.TemporaryDirectory() as home:
        schema = without_prose(create_app(Settings.from_env(home=Path(home))).openapi())
    routes = {
        f"{verb.upper()} {path}": route for path, verbs in schema["paths"].items() for verb, route in verbs.items()
    }
    return {name: json.dumps(part, sort_keys=True) for name, part in (routes | schema["components"]["schemas"]).items()}


PARTS = {"python": python, "cli": lambda: {name: flags(each) for name, each in commands().items()}, "rest": rest}

if __name__ == "__main__":
    RECORD.write_text(json.dumps({name: part() for name, part in PARTS.items()}, indent=1) + "\n")
