"""Fields that change a reply: stop strings, logprobs, choices, formats, tools and reasoning."""

import pickle
import random
from typing import Literal

import mlx.core as mx
import numpy as np
import pydantic
import pytest
from chat_models import FAMILIES, Speech
from local_server import Uncached, finish, text_of
from sdk_chats import PROTOCOLS, anthropic_sdk, openai_sdk
from serving import passes, served, tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's text completions

USER = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def client(saved):
    with served(saved()) as started:
        yield started


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("said", "stop", "wanted"),
    [
        ("It ends.\n\nOr not.", ["\n\n"], "It ends."),
        ("It ends. Or no", ["not at all"], "It ends. Or no"),
        ("aaab then", ["b t", "aab"], "a"),
        ("né é!", ["é!"], "né "),
    ],
)
def test_stop_strings_hold_however_the_tokens_fall(saying, said, stop, wanted, stream):
    client = saying("hermes", *[said + "<|im_end|>"] * 2)
    assert len(client.puppeteer.tokenizer.encode(".\n\n").ids) == 1
    route = openai_sdk(client.port).chat.completions
    reply = route.create(model="a", messages=USER, stop=stop, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join((c.delta if stream else c.message).content or "" for c in choices) == wanted
    assert choices[-1].finish_reason == "stop"
    other = anthropic_sdk(client.port).messages.create(
        model="a", messages=USER, stop_sequences=stop, max_tokens=99
    )
    assert other.stop_sequence == (None if said == wanted else stop[-1])
    assert other.stop_reason == ("end_turn" if said == wanted else "stop_sequence")


def test_a_stop_string_inside_a_token_ends_the_work_too(saying):
    client = saying("hermes", "It ends.\n\n" + "é" * 1400)
    reply = client.send_chat(USER, stop="\n\n", seed=0)
    n_said = len(client.puppeteer.tokenizer.encode("It ends.\n\n").ids)
    assert reply["usage"]["completion_tokens"] == n_said
    with passes(client) as shapes:
        client.at_rest()
    assert len(shapes) < 1000


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_the_sampled_tokens(client, saved, check, stream):
    asked = {"logprobs": True, "top_logprobs": 20, "temperature": 3, "seed": 1, "stream": stream}
    reply = finish(client.start_chat("chat", text_of(tokens(5)), 8, **asked))
    check(saved(), [1, *tokens(5), 1], reply, greedy=False)
    assert len(reply.logprobs) == 8
    route = openai_sdk(client.port).chat.completions
    typed = route.create(model="a", messages=USER, max_tokens=8, **asked)
    choices = [chunk.choices[0] for chunk in typed] if stream else typed.choices
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert [len(entry.top_logprobs) for entry in entries] == [20] * 8
    assert any(entry.token != entry.top_logprobs[0].token for entry in entries)


def test_text_completions_take_arrays_and_integer_logprobs(client, saved):
    route, prompts = openai_sdk(client.port).completions, [tokens(4, 1), tokens(6, 2)]
    wanted = [text_of(client.ask(prompt, 3).tokens) for prompt in prompts]
    for given in (prompts, [*map(text_of, prompts)]):
        reply = route.create(model="a", prompt=given, max_tokens=3, n=2, seed=-1)
        assert [(c.index, c.text) for c in reply.choices] == [(i, wanted[i // 2]) for i in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 12)
    (choice,) = route.create(model="a", prompt=prompts[0], max_tokens=3, logprobs=2).choices
    logits = Uncached(saved()).model(mx.array([prompts[0]]))[0, -1]
    best = (logits.max() - mx.logsumexp(logits)).item()
    assert choice.logprobs.token_logprobs[0] == pytest.approx(best, abs=1e-3)
    assert [len(top) for top in choice.logprobs.top_logprobs] == [2, 2, 2]
    for piece, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert piece and choice.text[offset:].startswith(piece)
    echoed = route.create(model="a", prompt=f"{text_of(prompts[0])} ", max_tokens=3, echo=True)
    assert echoed.choices[0].text == f"{text_of(prompts[0])} {wanted[0]}"


def test_a_text_completion_streams_and_keeps_every_marker(saying):
    client = saying("qwen", "a<think>\nb</think>\n<|im_end|>")
    sdk = openai_sdk(client.port).with_options()
    sdk._strict_response_validation = False  # Its type has no chunk without a finish_reason.
    chunks = list(sdk.completions.create(model="a", prompt="Go.", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "a<think>\nb</think>\n"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_seed_of_minus_one_is_no_seed(client):
    replies = [
        client.ask(tokens(4), 6, temperature=3, seed=seed).tokens for seed in (-1, -1, -2, -2)
    ]
    assert replies[0] != replies[1] and replies[2] == replies[3]


def test_n_gives_choices_that_stream_side_by_side(client):
    route, before = openai_sdk(client.port).chat.completions, client.at_rest()
    asked = {"model": "a", "n": 3, "temperature": 3, "seed": 5, "max_tokens": 5}
    asked["messages"] = [{"role": "user", "content": text_of(tokens(10, 7))}]
    whole = route.create(**asked, extra_body={"cache_salt": "n"})
    assert client.at_rest()["prefilled_tokens_total"] == before["prefilled_tokens_total"] + 12
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3 and whole.usage.completion_tokens == 15
    with route.stream(**asked) as events:
        streamed = events.until_done().current_completion_snapshot.choices
    assert [choice.message.content for choice in streamed] == texts


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    side: pydantic.conint(ge=0, le=9)
    lit: bool | None = None


class Order(pydantic.BaseModel, extra="forbid", strict=True):
    what: str
    How: Literal["a", "ab"] = "a"
    places: list[Place] = []
    count: pydantic.conint(ge=1, le=99)


ORDER = {"name": "order", "description": "", "parameters": Order.model_json_schema()}
TOOLS = [{"type": "function", "function": f} for f in (ORDER, {"name": "order_all"})]
GOOD = ("order", {"what": "é <", "How": "ab", "places": [{"side": 1}], "count": 2})


def wander(client, constraint, seed):
    """Any reply that a constraint allows. It prefers markers and closing signs, so it ends."""
    tokenizer, chance = client.puppeteer.tokenizer, random.Random(seed)
    ends = [tokenizer.token_to_id(end) for end in client.puppeteer.family.ends.split()]
    markers = set(tokenizer.get_added_tokens_decoder())
    quote, bracket, newline = (tokenizer.encode(sign).ids[0] for sign in '"]\n')
    matcher, reply = constraint.matcher(tokenizer.get_vocab_size()), []
    while not reply or reply[-1] not in ends:
        assert len(reply) < 500, tokenizer.decode(reply, skip_special_tokens=False)
        bits = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")
        allowed = set(np.flatnonzero(bits).tolist())
        signs = allowed & {*markers, quote, bracket} if chance.random() < 0.5 else None
        run = [chance.choice(sorted(signs or allowed)[:90])]
        if signs and newline in allowed and len(allowed) > 90 and not allowed & markers:
            run = tokenizer.encode("\n</parameter>\n").ids
        assert all(map(matcher.advance, run))
        reply += run
    return tokenizer.decode(reply, skip_special_tokens=False)


def allows(client, request, prompt, speech):
    """Whether a request lets the model say this."""
    puppeteer = client.puppeteer
    reply = puppeteer.tokenizer.encode(puppeteer.family.say(speech, prompt)).ids
    banned = [token for token, bias in request.penalties.logit_bias.items() if bias == -np.inf]
    matcher = request.constraint and request.constraint.matcher(1000)
    return not set(banned) & set(reply) and (not matcher or all(map(matcher.advance, reply)))


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_forced_call_may_be_it_is_read_and_fits_its_schema(saying, family):
    client = saying(family)
    asked = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "order"}}}
    client.send_chat(USER, max_tokens=1, **asked)
    for seed in range(2):
        client.puppeteer.script.append(wander(client, client.heard[0].request.constraint, seed))
        (choice,) = client.send_chat(USER, **asked)["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert (call["function"]["name"], choice["finish_reason"]) == ("order", "tool_calls")
        Order.model_validate_json(call["function"]["arguments"])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_rule_for_tools_allows_what_it_should_and_no_more(saying, family):
    client = saying(family)
    said = {
        "text": Speech("So.", "No."),
        "json": Speech("So.", '{"side": 3}'),
        "good": Speech("So.", "", [GOOD]),
        "bad": Speech("So.", "", [("order", {"what": "a", "count": 100})]),
        "other": Speech("So.", "", [("order_all", {})]),
    }
    strict = [{"type": "function", "function": ORDER | {"strict": True}}, TOOLS[1]]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    schema = {"type": "json_schema", "json_schema": {"schema": Place.model_json_schema()}}
    for asked, wanted in [
        ({"tool_choice": "none"}, "text json"),
        ({"tool_choice": "required"}, "good other"),
        ({"tool_choice": only}, "text json other"),
        ({"tools": strict}, "text json good other"),
        ({"response_format": schema}, "json good other"),
    ]:
        asked = {"tools": TOOLS} | asked
        client.send_chat(USER, max_tokens=1, **asked)
        request, prompt, _ = client.heard[-1]
        assert " ".join(k for k in said if allows(client, request, prompt, said[k])) == wanted
        assert "order_all" in prompt


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_random_model_is_held_to_a_format_and_to_a_tool_in_every_protocol(saying, protocol):
    schema, client = Place.model_json_schema(), saying("glm")
    named = {"type": "json_schema", "name": "place", "schema": schema}
    plain, shaped, forced = {
        "chat": (
            {"reasoning_effort": "none"},
            {"response_format": {"type": "json_schema", "json_schema": named}},
            "required",
        ),
        "messages": (
            {"thinking": {"type": "disabled"}},
            {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
            {"type": "tool", "name": "go"},
        ),
        "responses": (
            {"reasoning": {"effort": "none"}},
            {"text": {"format": named}},
            {"type": "function", "name": "go"},
        ),
    }[protocol]
    chat = PROTOCOLS[protocol](
        client.port, "", [], temperature=1, seed=0, parallel_tool_calls=False
    )
    chat.say("Go.")
    Place.model_validate_json(chat.ask(False, **plain, **shaped).speech.text)
    chat.tools = [{"name": "go", "description": "", "parameters": schema}]
    chat.say("Again.")
    ((name, arguments),) = chat.ask(True, **plain, tool_choice=forced).speech.calls
    assert name == "go" and Place.model_validate(arguments)


def test_another_rank_gets_the_same_grammar(saying):
    client = saying("gemma")
    client.send_chat(USER, max_tokens=1, tools=TOOLS, tool_choice="required")
    ours = client.heard[0].request.constraint
    theirs = pickle.loads(pickle.dumps(client.heard[0].request)).constraint
    assert wander(client, ours, 0) == wander(client, theirs, 0)


@pytest.mark.parametrize("reasoning", ["So.", "A call ends with </tool_call>, so."])
def test_one_call_is_the_last_where_parallel_ones_are_forbidden(saying, reasoning):
    client = saying("qwen", Speech(reasoning, "", [("a", {}), ("b", {})]))
    reply = client.send_chat(USER, parallel_tool_calls=False)
    assert [call["function"]["name"] for call in reply["choices"][0]["message"]["tool_calls"]] == [
        "a"
    ]
    assert reply["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "nothing"}}, "nothing"),
        ({"strict": {"properties": {"a": {"type": "string", "pattern": "a"}}}}, "pattern"),
        ({"strict": {"properties": 3}}, "`strict`"),
    ],
    ids=str,
)
def test_a_schema_that_cannot_be_held_to_is_refused(saying, more, cause):
    asked = {"response_format": {"type": "json_schema", "json_schema": more}}
    if "strict" in more:
        function = {"name": "f", "strict": True, "parameters": more["strict"]}
        asked = {"tools": [{"type": "function", "function": function}]}
    reply = saying("qwen").chat(USER, **asked)
    assert reply.status == 400 and "cannot be honoured" in reply.error and cause in reply.error


def test_tools_that_the_template_would_hide_are_refused(client):
    reply = client.chat(USER, tools=TOOLS)
    assert reply.status == 400 and "`tools`" in reply.error


@pytest.mark.parametrize(
    ("family", "protocol", "more", "wanted"),
    [
        ("gpt_oss", "chat", {}, "Effort: medium"),
        ("gpt_oss", "chat", {"reasoning_effort": "low"}, "Effort: low"),
        ("gpt_oss", "responses", {"reasoning": {"effort": "xhigh"}}, "Effort: high"),
        ("gpt_oss", "messages", {"output_config": {"effort": "high"}}, "Effort: high"),
        ("gpt_oss", "messages", {"thinking": {"type": "disabled"}}, "Effort: low"),
        ("glm", "chat", {"reasoning_effort": "high"}, "<|assistant|><think>"),
        ("glm", "chat", {"reasoning_effort": "none"}, "<|assistant|></think>"),
        ("glm", "chat", {"enable_thinking": False}, "<|assistant|></think>"),
        ("glm", "messages", {"thinking": {"type": "enabled", "budget_tokens": 9}}, "|><think>"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_effort_reaches_the_template(saying, family, protocol, more, wanted):
    client = saying(family)
    assert finish(client.start_chat(protocol, "Go.", 1, **more)).status == 200
    assert wanted in client.heard[0].prompt


def test_a_chat_runs_to_its_end_unless_a_limit_is_given(saying):
    client = saying("hermes", "é" * 270 + "<|im_end|>", "<|im_end|>")
    (choice,) = client.send_chat(USER)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("é" * 270, "stop")
    finish(client.send({"prompt": "Go."}))
    assert len(client.heard[0].reply) > 512 == client.heard[1].request.max_tokens
