"""Tiny models that chat in the syntax of real families, and say what a script tells them to.

The templates here are small ones of our own, each with the habits of its family: what it refuses,
what it silently drops, and which reasoning it keeps.
"""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from local_server import save_tiny_model
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from kvcache.engine import drafts, sequence

Call = tuple[str, dict[str, Any]]


class Speech(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: Sequence[Call] = ()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _qwen(speech: Speech, prompt: str) -> str:
    def written(name: str, arguments: dict[str, Any]) -> str:
        texts = {k: _json(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
        pairs = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())
        return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"

    thought = f"{speech.reasoning}\n</think>\n\n" * prompt.endswith("<think>\n")
    calls = "\n".join(written(*call) for call in speech.calls)
    return thought + "\n\n".join(filter(None, [speech.text, calls])) + "<|im_end|>"


def _hermes(speech: Speech, prompt: str) -> str:
    calls = [_json({"name": name, "arguments": arguments}) for name, arguments in speech.calls]
    said = [speech.text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return (
        f"<think>\n{speech.reasoning}\n</think>\n\n" + "\n".join(filter(None, said)) + "<|im_end|>"
    )


def _glm(speech: Speech, prompt: str) -> str:
    said = f"{speech.reasoning}</think>" * prompt.endswith("<think>") + speech.text
    for name, arguments in speech.calls:
        texts = {k: v if isinstance(v, str) else _json(v) for k, v in arguments.items()}
        pairs = [f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in texts.items()]
        said += f"<tool_call>{name}{''.join(pairs)}</tool_call>"
    return said + ("<|observation|>" if speech.calls else "<|user|>")


def _gemma(speech: Speech, prompt: str) -> str:
    def written(value: Any) -> str:
        if isinstance(value, dict):
            return (
                "{"
                + ",".join(f"{k}:{written(value[k])}" for k in sorted(value, key=str.lower))
                + "}"
            )
        if isinstance(value, list):
            return "[" + ",".join(map(written, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)

    opening = "" if prompt.endswith("<|channel>thought\n") else "<|channel>thought\n"
    said = f"{opening}{speech.reasoning}\n<channel|>" * (not prompt.endswith("<channel|>"))
    calls = [f"<|tool_call>call:{name}{written(given)}<tool_call|>" for name, given in speech.calls]
    return said + speech.text + "".join(calls) + ("<|tool_response>" if calls else "<turn|>")


def _gpt_oss(speech: Speech, prompt: str) -> str:
    said = f"<|channel|>analysis<|message|>{speech.reasoning}<|end|><|start|>assistant"
    if not speech.calls:
        return f"{said}<|channel|>final<|message|>{speech.text}<|return|>"
    if speech.text:
        said += f"<|channel|>commentary<|message|>{speech.text}<|end|><|start|>assistant"
    ((name, arguments),) = speech.calls
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
    return (
        f"{said}{header}{json.dumps(arguments, ensure_ascii=False, separators=(',', ':'))}<|call|>"
    )


_LAST_USER = """
{%- set at = namespace(user=-1, tool="") %}
{%- for m in messages %}{% if m.role == "user" %}{% set at.user = loop.index0 %}{% endif %}
{%- endfor %}"""
_CHATML = """
{%- if tools %}{{ "<|im_start|>system\\nTools: " ~ tools | tojson ~ "<|im_end|>\\n" }}{% endif %}
{%- for m in messages %}
  {%- if m.role not in ("user", "assistant", "tool", "system" if loop.first else "") %}
    {{- raise_exception("This role cannot stand here.") }}
  {%- endif %}
  {{- "<|im_start|>" ~ m.role ~ "\\n" }}
  {%- if m.role == "assistant" and loop.index0 > at.user %}
    {{- "<think>\\n" ~ m.reasoning_content | trim ~ "\\n</think>\\n\\n" }}
  {%- endif %}
  {{- m.content | trim }}
  {%- for call in m.tool_calls %}CALL{% endfor %}
  {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}OPENING{% endif %}"""
_QWEN = _CHATML.replace(
    "CALL",
    """{{- ("\\n\\n" if m.content else "") if loop.first else "\\n" }}
    {{- "<tool_call>\\n<function=" ~ call.function.name ~ ">\\n" }}
    {%- for key, value in call.function.arguments.items() %}
      {%- set nested = value is not string and value is iterable %}
      {{- "<parameter=" ~ key ~ ">\\n" ~ (value | tojson if nested else value) }}
      {{- "\\n</parameter>\\n" }}
    {%- endfor %}{{ "</function>\\n</tool_call>" }}""",
).replace("OPENING", """{{ "<think>\\n" if enable_thinking else "<think>\\n\\n</think>\\n\\n" }}""")
_HERMES = _CHATML.replace("OPENING", "").replace(
    "CALL",
    """{%- set tool_call = call.function %}{{ "\\n" if m.content or not loop.first else "" }}
    {{- "<tool_call>\\n" ~ {"name": tool_call.name, "arguments": tool_call.arguments} | tojson }}
    {{- "\\n</tool_call>" }}""",
)
_GLM = """
{%- if tools %}<|system|>Tools: {{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role in ("system", "user") %}{{ "<|" ~ m.role ~ "|>" ~ m.content }}
  {%- elif m.role == "tool" %}<|observation|>{{ m.content }}
  {%- elif m.role == "assistant" %}<|assistant|>
    {%- if m.reasoning_content and loop.index0 > at.user %}<think>{{ m.reasoning_content | trim }}
    {%- endif %}</think>{{ m.content | trim }}
    {%- for call in m.tool_calls %}<tool_call>{{ call.function.name }}
      {%- for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key>
        {{- "<arg_value>" ~ (value if value is string else value | tojson) }}</arg_value>
      {%- endfor %}</tool_call>
    {%- endfor %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ "<think>" if enable_thinking else "</think>" }}
{%- endif %}"""
_GEMMA = """
{%- macro written(x) %}
  {%- if x is string %}<|"|>{{ x }}<|"|>
  {%- elif x is mapping %}{{ "{" }}
    {%- for k, v in x | dictsort %}{{ k }}:{{ written(v) ~ "," * (not loop.last) }}{% endfor %}
    {{- "}" }}
  {%- elif x is iterable %}[{% for v in x %}{{ written(v) ~ "," * (not loop.last) }}{% endfor %}]
  {%- else %}{{ x | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}{{ "<|turn>system\\n" ~ written(tools) ~ "<turn|>\\n" }}{% endif %}
{%- for m in messages %}
  {%- if m.role == "tool" %}{{ "<|tool_response>" ~ m.content ~ "<tool_response|>" }}
  {%- else %}
    {%- if m.role != "assistant" or loop.first or loop.previtem.role != "tool" %}
      {{- "<|turn>" ~ m.role | replace("assistant", "model") ~ "\\n" }}
    {%- endif %}
    {%- if m.reasoning and loop.index0 > at.user %}
      {{- "<|channel>thought\\n" ~ m.reasoning ~ "\\n<channel|>" }}
    {%- endif %}
    {{- m.content | trim }}
    {%- for call in m.tool_calls %}
      {{- "<|tool_call>call:" ~ call.function.name ~ written(call.function.arguments) }}<tool_call|>
    {%- else %}{{ "<turn|>\\n" }}{% endfor %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != "tool" %}
  {{- "<|turn>model\\n" ~ ("" if enable_thinking else "<|channel>thought\\n<channel|>") }}
{%- endif %}"""
_GPT_OSS = """<|start|>system<|message|>Effort: {{ reasoning_effort or "medium" }}
{%- for tool in tools or [] %}{{ " // " + tool.function.description + tool.function | tojson }}
{%- endfor %}<|end|>
{%- for m in messages %}
  {%- if m.role == "user" or (m.role == "system" and loop.first) %}
    {{- "<|start|>" ~ m.role ~ "<|message|>" ~ m.content }}<|end|>
  {%- elif m.role == "tool" %}<|start|>functions.{{ at.tool }}<|message|>{{ m.content }}<|end|>
  {%- elif "tool_calls" in m %}
    {%- if m.content and m.thinking %}{{ raise_exception("Only one of them.") }}{% endif %}
    {%- if (m.content or m.thinking) and loop.index0 > at.user %}
      {{- "<|start|>assistant<|channel|>analysis<|message|>" ~ (m.content or m.thinking) }}<|end|>
    {%- endif %}
    {%- set call = m.tool_calls[0].function %}{% set at.tool = call.name %}
    {{- "<|start|>assistant to=functions." ~ call.name ~ "<|channel|>commentary json<|message|>" }}
    {{- call.arguments | tojson }}<|call|>
  {%- elif m.role == "assistant" %}
    {%- if "<|channel|>" in m.content %}{{ raise_exception("Markers in the text.") }}{% endif %}
    {{- "<|start|>assistant<|channel|>final<|message|>" ~ m.content }}<|end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""


class Family(NamedTuple):
    template: str
    ends: str
    markers: str
    say: Callable[[Speech, str], str]
    """A reply as the real model would write it, after a prompt that ends so."""
    architecture: str = "llama"
    """A quick one with the family's kinds of layer."""


_THINK_AND_CALL = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
FAMILIES = {
    "qwen": Family(_QWEN, "<|im_end|>", f"<|im_start|> {_THINK_AND_CALL}", _qwen, "lfm2"),
    "gemma": Family(
        _GEMMA,
        "<turn|> <|tool_response>",
        '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|> <|think|>',
        _gemma,
        "gemma3_text",
    ),
    "glm": Family(
        _GLM,
        "<|user|> <|observation|>",
        f"<|system|> <|assistant|> <arg_key> </arg_key> <arg_value> </arg_value> {_THINK_AND_CALL}",
        _glm,
    ),
    "gpt_oss": Family(
        _GPT_OSS,
        "<|return|> <|call|>",
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        _gpt_oss,
        "gemma3_text",
    ),
    "hermes": Family(_HERMES, "<|im_end|>", f"<|im_start|> {_THINK_AND_CALL}", _hermes),
}
_OFTEN = (  # Fewer tokens make quicker tests.
    'It ends.\n\n<function=put>\n<parameter=path>\n</parameter>\n{"name": "text", "arguments": '
    "to=functions json\ncommentary\nanalysis\nassistant\nthought\ncall"
)
_SMALL = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


@cache
def _trained(n_tokens: int) -> str:
    """A byte-level BPE of Python's own sources, in which ".\\n\\n" is one token as in real ones."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\s\w]+\n*|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=n_tokens, initial_alphabet=alphabet, show_progress=False
    )
    files = sorted(Path(argparse.__file__).parent.glob("*.py"))[: n_tokens // 100]
    texts = [file.read_text(encoding="utf-8") for file in files]
    tokenizer.train_from_iterator([*texts, _OFTEN * 2000], trainer)
    return tokenizer.to_str()


def save_chat_model(
    folder: Path, name: str, template: str | None = None, n_tokens: int = 500, **changes: Any
) -> Path:
    """As real ones do, it has some more logits than its tokenizer has tokens."""
    family, tokenizer = FAMILIES[name], Tokenizer.from_str(_trained(n_tokens))
    ends = family.ends.split()
    tokenizer.add_special_tokens(ends)
    tokenizer.add_tokens(
        [AddedToken(marker, normalized=False) for marker in family.markers.split()]
    )
    changes = _SMALL | {"vocab_size": tokenizer.get_vocab_size() + 3} | changes
    save_tiny_model(folder, changes.pop("architecture", family.architecture), **changes)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    template = template or _LAST_USER + family.template
    path.write_text(json.dumps(settings | {"eos_token": ends[0], "chat_template": template}))
    generation = {"eos_token_id": list(map(tokenizer.token_to_id, ends)), "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(generation | {"top_k": 20}))
    return folder


@dataclasses.dataclass
class Forced:
    """A constraint that allows one run of tokens."""

    tokens: list[int]
    vocabulary: int = 0
    at: int = 0

    def matcher(self, vocabulary: int) -> "Forced":
        return Forced(self.tokens, vocabulary)

    def mask(self) -> np.ndarray:
        bits = np.zeros(-(-self.vocabulary // 32) * 32, bool)
        bits[self.tokens[min(self.at, len(self.tokens) - 1)]] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def advance(self, token: int) -> bool:
        self.at += (allowed := self.tokens[self.at : self.at + 1] == [token])
        return allowed

    def rollback(self, n_tokens: int) -> None:
        self.at -= n_tokens


@contextlib.contextmanager
def scripts_as_drafts() -> Iterator[None]:
    """A forced reply is its own draft, so it takes a pass for many tokens and not for each."""
    usual = sequence.Sequence.draft

    def draft(row: sequence.Sequence, most: int) -> drafts.Draft:
        if not isinstance(forced := row.request.constraint, Forced) or row.finished:
            return usual(row, most)
        tokens = forced.tokens[row.n_generated :][: min(most, row.n_left - 1)]
        return drafts.Draft(tokens, [1.0] * len(tokens))

    with mock.patch.object(sequence.Sequence, "draft", draft):
        yield


class Heard(NamedTuple):
    request: Any
    prompt: str
    reply: list[int]


class Puppeteer:
    """Has an engine's model say the next speech, or text, of `script`. Past that it is free."""

    def __init__(self, engine: Any, folder: Path, name: str) -> None:
        self.family, self.tokenizer = (
            FAMILIES[name],
            Tokenizer.from_file(f"{folder}/tokenizer.json"),
        )
        self.script: list[Speech | str] = []
        self.heard: list[Heard] = []
        self._submit, engine.submit = engine.submit, self._submit_forced

    def _submit_forced(self, request: Any, *more: Any) -> Any:
        prompt = self.tokenizer.decode(list(request.tokens), skip_special_tokens=False)
        speech = self.speech_for(request)
        text = self.family.say(speech, prompt) if isinstance(speech, Speech) else speech
        self.heard.append(Heard(request, prompt, self.tokenizer.encode(text or "").ids))
        if text is not None:
            request = dataclasses.replace(request, constraint=Forced(self.heard[-1].reply))
        return self._submit(request, *more)

    def speech_for(self, request: Any) -> Speech | str | None:
        return self.script.pop(0) if self.script else None
