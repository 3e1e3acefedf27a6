"""A query's schema and its rules for tools, as a grammar of the whole reply in the model's syntax.

Grammars are written in llguidance's Lark. Reasoning is left free.
"""

import json
from collections.abc import Callable
from typing import Any

from .calls import GEMMA_QUOTE, HARMONY, resolved, types_of
from .query import ToolUse
from .syntax import HARMONY_REASONING, HARMONY_TEXT, REASONING, Syntax

_MOST_CHARACTERS = 2**22
_NEWLINES = r"/\n{1,2}/?"
_ANY_TEXT = "/(?s:.*)/"
# JSON is on one line, since a model can get lost in free whitespace. The separators are patterns.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Where values are not JSON, these rules of a schema cannot be held to.
_JSON_ONLY = "pattern format minLength maxLength minItems maxItems prefixItems uniqueItems allOf"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """A grammar that is being written. Its methods give expressions."""

    def __init__(self, syntax: Syntax, is_special: Callable[[int], bool]) -> None:
        self.syntax, self._is_special = syntax, is_special
        self._rules: dict[str, str] = {}
        self._size = 0

    def name(self) -> str:
        self._rules[name := f"r{len(self._rules)}"] = ""
        return name

    def rule(self, body: str, name: str = "", lazy: bool = False) -> str:
        name, self._size = name or self.name(), self._size + len(body)
        if self._size > _MOST_CHARACTERS:
            raise ValueError(f"its grammar passes the limit of {_MOST_CHARACTERS:,} characters")
        self._rules[name] = f"{name}{'[lazy]' * lazy}: {body}"
        return name

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules.values()])

    def _special(self, piece: str) -> int | None:
        """llguidance matches such a token only by its number, and never by its text."""
        token = self.syntax.added.get(piece)
        return token if token is not None and self._is_special(token) else None

    def marker(self, text: str) -> str:
        runs: list[Any] = []
        for piece in self.syntax.pieces(text):
            if (token := self._special(piece)) is not None:
                runs.append(token)
            elif runs and isinstance(runs[-1], str):
                runs[-1] += piece
            else:
                runs.append(piece)
        return " ".join(_quoted(run) if isinstance(run, str) else f"<[{run}]>" for run in runs)

    def is_token(self, marker: str) -> bool:
        """Whether it starts with a token that no text can spell."""
        return self._special(self.syntax.pieces(marker)[0]) is not None

    def free(self, *markers: str) -> str:
        """Any tokens but the first of these markers, and those that end a reply."""
        firsts = {self._special(self.syntax.pieces(marker)[0]) for marker in markers}
        banned = sorted(token for token in firsts | self.syntax.ends if token is not None)
        return f"<[^{','.join(map(str, banned))}]>*"

    def until(self, marker: str, *others: str) -> str:
        """Anything but the other markers and those of a call, and then this one."""
        if self.is_token(marker):
            others += tuple(filter(None, self.syntax.markers.call or ()))
            return f"{self.free(marker, *others)} {self.marker(marker)}"
        return self.rule(f"{_ANY_TEXT} {_quoted(marker)}", lazy=True)

    def json(self, schema: Any, strict: bool = True, root: Any = None) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if root and "$ref" in json.dumps(schema):
            schema = {
                name: root[name] for name in ("$defs", "definitions") if name in root
            } | schema
        options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


class Arguments:
    """The grammar of one tool's arguments, for families that do not write them as JSON."""

    def __init__(self, lark: Lark, root: dict[str, Any], strict: bool) -> None:
        self._lark, self._root, self._strict = lark, root, strict
        self._references: dict[str, str] = {}

    def _checked(self, schema: Any) -> dict[str, Any]:
        schema = resolved(schema, self._root)
        if self._strict and (names := schema.keys() & set(_JSON_ONLY.split())):
            raise ValueError(f"this model writes no JSON there, so {sorted(names)} cannot hold")
        return schema

    def tagged(self, opening: str, closing: str) -> str:
        """Each argument between two tags. A string is written bare, and anything else as JSON."""
        root, pairs = resolved(self._root, self._root), []
        for key, schema in root.get("properties", {}).items():
            optional = "" if key in root.get("required", ()) else "?"
            start = self._lark.marker(opening.replace("KEY", key))
            pairs.append(f"({start} {self._bare(schema, closing)}){optional}")
        return " ".join(pairs)

    def _bare(self, schema: Any, closing: str) -> str:
        lark = self._lark
        if "string" not in types_of(schema, self._root):
            return f"{lark.json(schema, self._strict, self._root)} {lark.marker(closing)}"
        schema = self._checked(schema)
        if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
            texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
            return f"({' | '.join(map(_quoted, texts))}) {lark.marker(closing)}"
        options = [self._checked(each) for each in schema.get("anyOf") or schema.get("oneOf") or []]
        if options and not any(
            "string" in types_of(o, self._root) and "enum" not in o for o in options
        ):
            return f"({' | '.join(self._bare(option, closing) for option in options)})"
        return lark.until(closing)

    def gemma(self, schema: Any) -> str:
        """JSON, but with bare keys in order, and a token of its own around strings."""
        lark = self._lark
        reference = schema.get("$ref") if isinstance(schema, dict) else None
        if (key := reference or ("any" if not schema or schema is True else None)) is None:
            return lark.rule(self._gemma(schema))
        if key not in self._references:  # These can hold themselves.
            self._references[key] = lark.name()
            lark.rule(self._gemma(schema), self._references[key])
        return self._references[key]

    def _gemma(self, schema: Any) -> str:
        lark, schema = self._lark, self._checked(schema)
        quote = lark.marker(GEMMA_QUOTE)
        if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
            return " | ".join(
                f"{quote} {_quoted(v)} {quote}" if isinstance(v, str) else _quoted(json.dumps(v))
                for v in values
            )
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return " | ".join(map(self.gemma, options))
        forms = []
        types = types_of(schema, self._root) or {"string", "number", "boolean", "array", "object"}
        for kind in sorted(types):
            if kind == "string":
                forms.append(f"{quote} {lark.until(GEMMA_QUOTE)}")
            elif kind == "array":
                item = self.gemma(schema.get("items"))
                forms.append(f'"[" ({item} ("," {item})*)? "]"')
            elif kind == "object":
                forms.append(f'"{{" {self._members(schema)} "}}"')
            else:
                forms.append(lark.json(schema | {"type": kind}, self._strict))
        return " | ".join(forms)

    def _members(self, schema: dict[str, Any]) -> str:
        properties, others = schema.get("properties"), schema.get("additionalProperties", True)
        if properties is None and others is not False:
            member = rf"/[\w-]+:/ {self.gemma(others)}"
            return f'({member} ("," {member})*)?'
        first = later = '""'  # The members from here on, before any has been written, and after.
        for key in sorted(properties or (), key=str.lower, reverse=True):
            member = self._lark.rule(
                f"{_quoted(f'{key}:')} {self.gemma(schema['properties'][key])}"
            )
            required = key in schema.get("required", ())
            first = self._lark.rule(f"{member} {later}" + f" | {first}" * (not required))
            later = self._lark.rule(f'("," {member}){"" if required else "?"} {later}')
        return first


def _call(lark: Lark, family: str | None, name: str, schema: Any, strict: bool) -> str:
    """What stands between the markers of a call."""
    schema = {"type": "object"} | (schema or {"properties": {}, "additionalProperties": False})
    arguments = Arguments(lark, schema, strict)
    match family:
        case "json_tools":
            head = f'\n{{"name": {json.dumps(name)}, "arguments": '
            return rf'{_quoted(head)} {lark.json(schema, strict)} "}}\n"'
        case "qwen3_coder":
            pairs = arguments.tagged("<parameter=KEY>\n", "\n</parameter>\n")
            head = f"\n<function={name}>\n"
            return rf'{_quoted(head)} {pairs} "</function>\n"'
        case "glm47":
            pairs = arguments.tagged("<arg_key>KEY</arg_key><arg_value>", "</arg_value>")
            return f"{_quoted(name)} {pairs}"
        case "gemma4":
            return f"{_quoted(f'call:{name}')} {arguments.gemma(schema)}"
        case _ if family == HARMONY:  # as templates write it, and as the model does
            ways = (
                f" to=functions.{name}<|channel|>commentary json",
                f"<|channel|>commentary to=functions.{name} <|constrain|>json",
            )
            header = " | ".join(lark.marker(f"{way}<|message|>") for way in ways)
            return f"({header}) {lark.json(schema, strict)}"
    raise ValueError("the server has no grammar for this model's tool calls")


def reply_grammar(lark: Lark, use: ToolUse, schema: Any, state: str | None, may_think: bool) -> str:
    """`state` is the one that the reply starts in. Raises ValueError if it cannot be written."""
    text = "" if schema is None or use.mode == "required" else lark.json(schema)
    if state is None:
        return lark.source(text)
    markers, call = lark.syntax.markers, ""
    if use.mode != "none" and (schemas := use.schemas()):
        calls = [
            _call(lark, markers.call_family, name, schemas[name], name in use.strict)
            for name in use.allowed or schemas
        ]
        call = lark.rule(" | ".join(calls))
    if lark.syntax.is_harmony:
        return lark.source(_channels(lark, use, text, call))
    if markers.ignored or markers.transitions:
        raise ValueError("the server has no grammar for this model's replies")
    free, thought = not text and use.mode != "required", ""
    if markers.think and state == REASONING:
        thought = lark.until(markers.think[1])
    elif (
        markers.think
        and may_think
        and not (free and markers.call and lark.is_token(markers.call[0]))
    ):
        thought = f"({lark.marker(markers.think[0])} {lark.until(markers.think[1])})?"
    answer = _text_with_calls(lark, call) if free else _json_or_calls(lark, use, text, call)
    return lark.source(f"{thought} {answer}")


def _channels(lark: Lark, use: ToolUse, text: str, call: str) -> str:
    others = "<|start|>", "<|channel|>", "<|message|>"
    reasoning = f"{lark.marker(HARMONY_REASONING)} {lark.until('<|end|>', *others)}"
    final = f"{lark.marker(HARMONY_TEXT)} {text or lark.free('<|end|>', *others)}"
    answers = " | ".join(filter(None, [call, "" if use.mode == "required" else final]))
    return f"({reasoning} {lark.marker('<|start|>assistant')})? ({answers})"


def _text_with_calls(lark: Lark, call: str) -> str:
    """Where a call starts with a token of its own, the text may have any other, and so reason."""
    start, end = lark.syntax.markers.call or ("", "")
    if not lark.is_token(start):
        return f"({lark.until(start)} {call} {lark.marker(end)})* {_ANY_TEXT}"
    return (
        f"{lark.free(start)} ({lark.marker(start)} {call} {lark.marker(end)} {lark.free(start)})*"
    )


def _json_or_calls(lark: Lark, use: ToolUse, text: str, call: str) -> str:
    start, end = lark.syntax.markers.call or ("", "")
    calls = call and f"{lark.marker(start)} {call} {lark.marker(end)}"
    if calls and use.parallel:
        calls += f" ({_NEWLINES} {calls})*"
    return f"{_NEWLINES} ({' | '.join(filter(None, [text, calls]))})"
