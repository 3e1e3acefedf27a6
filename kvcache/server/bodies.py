"""From the bytes of a request to checked fields."""

import json
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from .errors import Refusal

MOST_BYTES = 64 * 2**20
MOST_CONTAINERS = 2**17
MOST_VALUES = 2**21
MOST_DEPTH = 64
DEFAULT_MODEL = "default_model"

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEEPER = np.zeros(256, np.int8)
_DEEPER[list(b"[{")], _DEEPER[list(b"]}")] = 1, -1
# These change a tokenizer that all requests share, or what it returns.
_TOKENIZER_ARGUMENTS = {"truncation", "padding", "max_length", "tokenizer_kwargs", "return_tensors"}


def read_json(body: bytes) -> dict[str, Any]:
    _check_structure(body)
    try:
        fields = json.loads(body.decode())
    except ValueError as error:
        raise Refusal(f"The body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(f"The body must be a JSON object, not {fields!r:.40}.")
    return fields


def _check_structure(body: bytes) -> None:
    """Parsing holds Python's lock, and so stops every reply, for as long as the values take."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    _limit("strings", marks.count(b'"') // 2, MOST_VALUES // 4)
    structure = b"".join(marks.split(b'"')[::2])
    n_commas, n_containers = structure.count(b","), structure.count(b"[") + structure.count(b"{")
    _limit("values", n_commas, MOST_VALUES)
    _limit("objects and arrays", n_containers, MOST_CONTAINERS)
    steps = _DEEPER[np.frombuffer(structure[: n_commas + 2 * n_containers], np.uint8)]
    _limit("levels of nesting", int(steps.cumsum().max(initial=0)), MOST_DEPTH)


def _limit(what: str, count: int, most: int) -> None:
    if count > most:
        raise Refusal(f"The body has {count:,} {what}. The limit is {most:,}.")


class Shape(BaseModel):
    """A JSON object. A null stands for a field's default, and unknown fields are taken as hints."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None or k == "draft_model"}


Count = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0, lt=2**31)]
Signed = Annotated[float, Field(gt=-(2**31), lt=2**31)]
Stops = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=256)]
TokenId = Annotated[int, Field(strict=False)]


def listed(value: Any) -> Any:
    """For a field that takes one string or a list of them."""
    return [value] if isinstance(value, str) else value


class Body(Shape):
    """The fields that every route takes."""

    unsupported: ClassVar[dict[str, str]] = {}
    """Fields that would change the answer and cannot be honoured, each with what to do."""

    model: str = DEFAULT_MODEL
    adapters: str | None = None
    draft_model: str | None = DEFAULT_MODEL
    num_draft_tokens: Annotated[int, Field(ge=0)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Amount | None = None
    top_p: Fraction | None = None
    top_k: Count | None = None
    min_p: Fraction | None = None
    xtc_probability: Fraction | None = None
    xtc_threshold: Fraction | None = None

    logit_bias: dict[TokenId, Annotated[float, Field(strict=False, lt=1e38)]] | None = None
    repetition_penalty: Amount | None = None
    repetition_context_size: Count | None = None
    presence_penalty: Signed | None = None
    presence_context_size: Count | None = None
    frequency_penalty: Signed | None = None
    frequency_context_size: Count | None = None

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Self:
        for name, advice in cls.unsupported.items():
            if fields.get(name):
                raise Refusal(f"`{name}` is not supported. {advice}")
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise Refusal(_first_problem(error, fields)) from None
        if body.xtc_probability and (body.xtc_threshold or 0) > 0.5:
            raise Refusal(f"`xtc_threshold` must be at most 0.5, not {body.xtc_threshold}.")
        if names := body.chat_template_kwargs.keys() & _TOKENIZER_ARGUMENTS:
            raise Refusal(f"`chat_template_kwargs` must not have {sorted(names)}.")
        return body


def _first_problem(error: ValidationError, fields: Any) -> str:
    """Such as "`messages[2].role`: Field required"."""
    problem = max(error.errors(include_url=False), key=lambda each: len(each["loc"]))
    path, steps, missing = "", problem["loc"], problem["type"] == "missing"
    for step in steps[: len(steps) - missing]:  # Among them are the names of a union's members.
        if isinstance(fields, list) and isinstance(step, int) and step < len(fields):
            path, fields = f"{path}[{step}]", fields[step]
        elif isinstance(fields, dict) and step in fields:
            path, fields = f"{path}.{step}", fields[step]
    if missing:
        return f"`{f'{path}.{steps[-1]}'[1:]:.200}` is missing."
    return f"`{path[1:]:.200}`: {problem['msg']:.300}. It is {_short(fields)}."


def _short(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, dict | list) else f"{value!r:.60}"
