"""A seeded trace of agents that share system prompts, call tools, edit, and drop their reasoning.

The sizes and rates here are chosen to resemble coding agents. They were not recorded from any.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_HEADER, _THINK = [1, 2, 3], [4, 5]  # A template's start of a reply, and of its reasoning.


class Request(NamedTuple):
    agent: int
    prompt: list[int]
    reply: list[int]
    n_system: int
    """The length of the system prompt, or 0 if the last message is a tool's."""


@dataclass
class _Agent:
    system: list[int]
    messages: list[tuple[str, list[int]]] = field(default_factory=list)
    """Roles are "user", "tool", "reply" and "reasoning", which follows a reply's header."""

    def places(self, role: str) -> list[int]:
        return [i for i, message in enumerate(self.messages) if message[0] == role]


def _text(rng: random.Random, typical: int) -> list[int]:
    n = min(max(round(typical * rng.lognormvariate(0, 0.7)), 4), 5 * typical)
    return rng.choices(range(10, 50_000), k=n)


def _advance(agent: _Agent, rng: random.Random, scale: float) -> None:
    draw, messages = rng.random(), agent.messages
    if messages and draw < 0.62:
        messages.append(("tool", _text(rng, round(600 * scale))))
    elif not messages or draw < 0.85:  # A new turn, before which templates drop all reasoning.
        messages[:] = [message for message in messages if message[0] != "reasoning"]
        messages.append(("user", _text(rng, round(120 * scale))))
    elif draw < 0.90:  # Another reply to the same prompt.
        del messages[-3:]
    elif draw < 0.96 or not agent.places("tool"):  # One of the last user messages is edited.
        place = rng.choice(agent.places("user")[-2:])
        old = messages[place][1]
        messages[place:] = [("user", old[: rng.randrange(len(old))] + _text(rng, 30))]
    else:  # An old tool result is cut to save context, and the rest stays.
        messages[rng.choice(agent.places("tool"))] = "tool", _text(rng, 12)
        messages.append(("tool", _text(rng, round(600 * scale))))


def requests(seed: int, n_agents: int, n_requests: int, scale: float = 1) -> Iterator[Request]:
    """Agents take turns at random, each for a few requests. `scale` multiplies all lengths."""
    rng = random.Random(seed)
    systems = [rng.choices(range(10, 50_000), k=round(n * scale)) for n in (3000, 7000)]
    agents, number = [_Agent(systems[i % 2]) for i in range(n_agents)], 0
    for _ in range(n_requests):
        number = rng.randrange(n_agents) if rng.random() < 0.5 else number
        agent = agents[number]
        _advance(agent, rng, scale)
        history = [token for _, text in agent.messages for token in text]
        n_system = len(agent.system) if agent.messages[-1][0] == "user" else 0
        reasoning, answer = _text(rng, round(200 * scale)), _text(rng, round(100 * scale))
        prompt = agent.system + history + _HEADER + _THINK
        yield Request(number, prompt, reasoning + answer, n_system)
        agent.messages += [("reply", _HEADER), ("reasoning", _THINK + reasoning), ("reply", answer)]
