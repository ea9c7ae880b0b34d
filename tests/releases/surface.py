"""What programs depend on, as lines that a later release may add to but not lose."""

import enum
import inspect
import pkgutil
from importlib import import_module

import click
import msgspec
from fastapi.routing import iter_route_contexts

from skyhop.cli.main import _HIDDEN, cli
from skyhop.server.openapi import document
from skyhop.server.routes import table
from skyhop.spec.schema import json_schema
from tests.releases.names import NEEDED, names


def surface():
    files = (line for kind in ("task", "config", "volume") for line in _keys(json_schema(kind), kind))
    return {*names(), *_commands(cli, "skyhop"), *_routes(), *_structs(), *files}


def _commands(command, path):
    yield f"command {path}"
    for each in command.params:
        if isinstance(each, click.Option):
            for flag in (*each.opts, *each.secondary_opts):
                yield f"flag {path} {flag}"
                yield f"flag {path} {flag} takes {'nothing' if each.is_flag else 'a value'}"
                yield from (f"flag {path} {flag} {choice}" for choice in getattr(each.type, "choices", ()))
                if each.multiple:
                    yield f"flag {path} {flag} repeats"
        if each.required:
            yield f"command {path}: {each.name}{NEEDED}"
    for index, each in enumerate(each for each in command.params if isinstance(each, click.Argument)):
        yield f"command {path} takes argument {index}"
        if each.nargs < 0:
            yield f"command {path} takes many as argument {index}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in [*command.list_commands(context), *(_HIDDEN if command is cli else ())]:
            yield from _commands(command.get_command(context, name), f"{path} {name}")


def _modules(package):
    found = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    return [import_module(each.name) for each in found]


def _routes():
    """Without the dashboard's: its pages come with the server, and only they call those."""
    routes = table.api.routes
    for route in iter_route_contexts(routes):
        yield from (f"route {method} {route.path}" for method in route.methods or ["WS"])
    described = document(routes)
    schemas = described["components"]["schemas"]
    for path, operations in described["paths"].items():
        for method, operation in operations.items():
            yield from _call(f"call {method.upper()} {path}", operation, schemas)


def _call(call, operation, schemas):
    """A route's query, and the outermost fields of its bodies. What is inside those is a struct."""

    def objects(schema):
        if "$ref" in schema:
            yield schemas[schema["$ref"].rpartition("/")[2]]
        for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
            yield from objects(inner)

    def bodies(part):
        return objects(part.get("content", {}).get("application/json", {}).get("schema", {}))

    yield call
    for each in operation.get("parameters", ()):
        yield f"{call} takes {each['name']} in its {each['in']}"
        if each["required"]:
            yield f"{call}: {each['name']}{NEEDED}"
    for body in bodies(operation.get("requestBody", {})):
        yield from (f"{call} takes {name}" for name in body.get("properties", ()))
        yield from (f"{call}: {name}{NEEDED}" for name in body.get("required", ()))
    for body in bodies(operation["responses"]["200"]):
        yield from (f"{call} gives {name}" for name in body.get("properties", ()))


def _structs():
    for module in _modules("skyhop.wire"):
        for name, kind in vars(module).items():
            if not inspect.isclass(kind) or kind.__module__ != module.__name__:
                continue
            path = f"wire.{name}"
            if issubclass(kind, enum.Enum):
                yield from (f"value {path} = {member.value}" for member in kind)
            elif issubclass(kind, msgspec.Struct):
                yield f"struct {path}"
                for field in msgspec.structs.fields(kind):
                    yield f"field {path}.{field.encode_name}"
                    if field.required:
                        yield f"struct {path}: {field.encode_name}{NEEDED}"


def _keys(schema, path):
    """Of a file that users write. `*` stands for any key or item."""
    if not isinstance(schema, dict):
        return
    for key, inner in schema.get("properties", {}).items():
        yield f"key {path}.{key}"
        yield from _keys(inner, f"{path}.{key}")
    for inner in schema.get("anyOf", ()):
        yield from _keys(inner, path)
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        yield from _keys(inner, f"{path}.*")
