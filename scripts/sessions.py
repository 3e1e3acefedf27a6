"""An agent's session apart from any protocol, and what a perfect prefix cache would compute of it.

That figure comes from the template and the tokenizer alone, with none of the server's code.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from chat_models import FAMILIES, Speech, save_chat_model
from transformers import AutoTokenizer


class Step(NamedTuple):
    results: list[str]
    """Those of the calls in the reply before."""
    said: list[str]
    """The user's messages."""
    reply: Speech


class Session(NamedTuple):
    system: str
    tools: list[dict[str, Any]]
    steps: list[Step]

    @classmethod
    def load(cls, path: Path) -> "Session":
        system, tools, steps = json.loads(path.read_bytes())
        return cls(system, tools, [Step(*given, Speech(*reply)) for *given, reply in steps])


def for_family(speech: Speech, family: str) -> Speech:
    """Two of the templates have no place for text before a call."""
    return speech._replace(text="") if speech.calls and family in ("gemma", "gpt_oss") else speech


def save_replaying_model(folder: Path, family: str, templates: Path | None) -> Path:
    """With the family's kinds of layer, and as narrow as can be, since prompts are long."""
    template = templates and (templates / f"{family}.jinja").read_text(encoding="utf-8")
    narrow = {"hidden_size": 16, "intermediate_size": 16, "block_dim": 16, "block_ff_dim": 16}
    narrow |= {"num_attention_heads": 1, "sliding_window": 128}
    return save_chat_model(folder, family, template, 4000, **narrow)


class Need(NamedTuple):
    n_prompt: int
    n_new: int
    """The tokens after the longest start that an earlier prompt and its reply have too."""
    branches: bool
    """Whether that start ends inside an earlier sequence, where no prompt has branched off yet."""
    n_said: int
    """The tokens from the start of the user's new message on, or 0 if there is none."""


def perfect(session: Session, model: Path, family: str) -> list[Need]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tools = [{"type": "function", "function": tool} for tool in session.tools]
    messages: list[dict[str, Any]] = [{"role": "system", "content": session.system}]
    stored, branched, needs, ids = [np.array([-1])], {0}, [], []
    for number, (results, said, reply) in enumerate(session.steps):
        for call_id, text in zip(ids, results, strict=True):
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        messages += [{"role": "user", "content": text} for text in said]
        text = tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, enable_thinking=True, tokenize=False
        )
        prompt, reply = tokenizer.encode(text, add_special_tokens=False), for_family(reply, family)
        n_old, at_end = max((n := _n_common(prompt, s), n == len(s)) for s in stored)
        new_text = text[text.rindex(said[0].strip()) :] if said else ""
        n_said = len(tokenizer.encode(new_text, add_special_tokens=False))
        branches = not at_end and n_old not in branched
        needs.append(Need(len(prompt), len(prompt) - n_old, branches, n_said))
        branched.add(n_old)
        answer = tokenizer.encode(FAMILIES[family].say(reply, text), add_special_tokens=False)
        stored.append(np.array(prompt + answer))
        ids = [f"call{number}_{i}" for i in range(len(reply.calls))]
        messages.append({"role": "assistant", "content": reply.text})
        messages[-1] |= dict.fromkeys(
            ["reasoning_content", "reasoning", "thinking"], reply.reasoning
        )
        if reply.calls:
            messages[-1]["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}
                for call_id, (name, given) in zip(ids, reply.calls, strict=True)
            ]
    return needs


def _n_common(prompt: list[int], stored: np.ndarray) -> int:
    n = min(len(prompt) - 1, len(stored))
    return int(np.append(stored[:n] != prompt[:n], True).argmax())
