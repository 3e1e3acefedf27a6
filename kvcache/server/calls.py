"""From the text of a tool call to its name and arguments.

mlx-lm's parsers serve for most families. Those here replace the ones that lose a call or change
it: by stripping a value's indentation, by refusing a value of another type than the schema's, or
by knowing only keys that are words.
"""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from ..lm.text import Markers
from .query import ToolUse

HARMONY = "harmony"
GEMMA_QUOTE = '<|"|>'
Calls = list[dict[str, Any]]

_QWEN_NAME = re.compile(r"\s*<function=\s*([^\s<>]+)")
_QWEN_ARGUMENT = re.compile(
    r"<parameter=\s*([^\s<>]+)>?\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>|\Z)", re.S
)
_GLM_ARGUMENT = re.compile(
    r"<arg_key>\s*(.*?)\s*</arg_key>(?:\\n|\s)*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)",
    re.S,
)
_GEMMA_KEY = re.compile(r"(?<=[{,])\s*([^{}\[\],:]+?)\s*:")
_GEMMA_NAME = re.compile(r"\s*call:([^\s{]+)\s*")
_HARMONY_CALL = re.compile(r"(?:functions\.)?([^\s<]+).*?<\|message\|>(.*)", re.S)
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def resolved(schema: Any, root: Any) -> dict[str, Any]:
    """A schema, or the one within `root` that it refers to."""
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def types_of(schema: Any, root: Any, depth: int = 3) -> set[str]:
    """The JSON types that a schema names."""
    schema = resolved(schema, root)
    if named := schema.get("type"):
        return {named} if isinstance(named, str) else set(named)
    values = schema.get("enum", [schema["const"]] if "const" in schema else [])
    others = schema.get("anyOf") or schema.get("oneOf") or [] if depth else []
    return set().union(
        *(_JSON_TYPES[type(value)] for value in values),
        *(types_of(other, root, depth - 1) for other in others),
    )


def _value(text: str, types: set[str]) -> Any:
    """What is written without quotes is a string, unless it reads as one of the other types."""
    if types != {"string"}:
        for read in (json.loads, ast.literal_eval):
            try:
                value = json.loads(json.dumps(read(text.strip()), allow_nan=False))
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
            if "string" not in types or _JSON_TYPES[type(value)] & types - {"string"}:
                return value
    return text


def _tagged(name: str, pairs: list[tuple[str, str]], use: ToolUse) -> Calls:
    root = use.schemas().get(name, {})
    schemas = root.get("properties", {})
    arguments = {key: _value(text, types_of(schemas.get(key), root)) for key, text in pairs}
    return [{"name": name, "arguments": arguments}]


def _qwen(text: str, use: ToolUse) -> Calls:
    name, pairs = _QWEN_NAME.match(text), _QWEN_ARGUMENT.findall(text)
    return _tagged(name[1], pairs, use) if name and (pairs or "<parameter=" not in text) else []


def _glm(text: str, use: ToolUse) -> Calls:
    pairs = _GLM_ARGUMENT.findall(text)
    return _tagged(text.partition("<arg_key>")[0].strip(), pairs, use) if pairs else []


def _gemma(text: str, use: ToolUse) -> Calls:
    if (name := _GEMMA_NAME.match(text)) is None:
        return []
    pieces = text[name.end() :].split(GEMMA_QUOTE)
    for i, piece in enumerate(pieces):
        quoted = _GEMMA_KEY.sub(lambda key: f"{json.dumps(key[1])}:", piece) if i % 2 == 0 else ""
        pieces[i] = json.dumps(piece) if i % 2 else re.sub(r"(?<=[:,\[])None\b", "null", quoted)
    return [{"name": name[1], "arguments": json.loads("".join(pieces))}]


def _harmony(text: str, use: ToolUse) -> Calls:
    found = _HARMONY_CALL.match(text)
    return [{"name": found[1], "arguments": json.loads(found[2].strip() or "{}")}] if found else []


_OWN: dict[str | None, Callable[[str, ToolUse], Calls]] = {
    "qwen3_coder": _qwen,
    "glm47": _glm,
    "gemma4": _gemma,
    HARMONY: _harmony,
}


def parse_calls(text: str, markers: Markers, use: ToolUse) -> Calls:
    """Each has a `name`, `arguments` and perhaps an `id`. None at all if the text is no call."""
    attempts: list[tuple[Any, Any]] = [
        (_OWN.get(markers.call_family), use),
        (markers.parse_calls, use.tools or None),
        (markers.parse_calls, None),  # With no schema to fit, it takes values as they are written.
    ]
    for parse, tools in attempts:
        try:
            found = parse(text, tools) if parse else []
            calls = found if isinstance(found, list) else [found]
            calls = json.loads(json.dumps(calls, allow_nan=False))
            for call in calls:
                arguments = call.get("arguments") or {}
                call["arguments"] = (
                    json.loads(arguments) if isinstance(arguments, str) else arguments
                )
        except Exception:  # Parsers raise whatever they like.
            continue
        if calls and all(_is_call(call) for call in calls):
            return calls
    return []


def _is_call(call: dict[str, Any]) -> bool:
    return isinstance(call.get("name"), str) and isinstance(call["arguments"], dict)
