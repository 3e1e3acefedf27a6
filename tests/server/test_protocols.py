"""The three protocols, through their official SDKs, on each family's syntax and template."""

import json

import anthropic
import openai
import pytest
from chat_models import FAMILIES, Speech
from local_server import PATHS, finish
from sdk_chats import PROTOCOLS, anthropic_sdk, openai_sdk

FILE = {"path": {"type": "string"}, "text": {"type": "string"}, "-n": {"type": "integer"}}
TOOLS = [{"name": "put", "description": "", "parameters": {"type": "object", "properties": FILE}}]
WRITTEN = ("put", {"-n": 3, "path": "12", "text": '  if "é" < 1:\n'})
USER = [{"role": "user", "content": "Go."}]
REASONS = {
    "chat": ("stop", "tool_calls", "length"),
    "messages": ("end_turn", "tool_use", "max_tokens"),
    "responses": ("completed", "completed", "incomplete"),
}
protocols = pytest.mark.parametrize("protocol", PROTOCOLS)
streams = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def n_common(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_loop_has_the_same_tokens_in_every_protocol_and_keeps_them(saying, family):
    calls = [WRITTEN] if family == "gpt_oss" else [WRITTEN, ("put", {})]
    script = [
        Speech("So.\nAh", "On it.", calls),
        Speech("Ok", "", [WRITTEN]),
        Speech("Hm", "é", []),
    ]
    prompts = []
    for number, (protocol, kind) in enumerate(PROTOCOLS.items()):
        client = saying(family, *script)
        chat = kind(client.port, "Be brief.", TOOLS, cache_salt=protocol)
        chat.say("Go.")
        for turn, speech in enumerate(script):
            answer, heard = chat.ask(stream=(turn + number) % 2 == 0), client.heard[-1]
            assert (
                answer.speech == speech and answer.reason == REASONS[protocol][bool(speech.calls)]
            )
            assert (answer.n_prompt, answer.n_generated) == (
                len(heard.request.tokens),
                len(heard.reply),
            )
            if turn:
                said = [*client.heard[-2].request.tokens, *client.heard[-2].reply]
                shared = n_common(said, heard.request.tokens)
                assert shared - 1 <= answer.n_cached <= shared
                if family == "gpt_oss":  # Its template spells a call otherwise than the model does.
                    assert f"analysis<|message|>{script[turn - 1].reasoning}" in heard.prompt
                else:
                    assert shared == len(said)
            for call_id in answer.call_ids:
                chat.report(call_id, "Done.")
        prompts.append([heard.prompt for heard in client.heard])
    assert prompts[0] == prompts[1] == prompts[2] and "Be brief." in prompts[0][0]


@protocols
@streams
def test_a_reply_that_is_cut_short_says_so_and_keeps_half_a_call_as_text(saying, protocol, stream):
    client = saying(
        "qwen", "So.</think>On it.\n\n<tool_call>\n<function=put>\n<parameter=path>\nabcd"
    )
    chat = PROTOCOLS[protocol](client.port, "", [])
    chat.say("Go.")
    n_tokens = len(client.puppeteer.tokenizer.encode(client.puppeteer.script[0]).ids)
    limit = "max_output_tokens" if protocol == "responses" else "max_tokens"
    answer = chat.ask(stream, **{limit: n_tokens})
    assert answer.speech == Speech(
        "So.", "On it.\n\n<tool_call>\n<function=put>\n<parameter=path>\nabcd", []
    )
    assert answer.reason == REASONS[protocol][2]


def test_counting_tokens(saying):
    client = saying("glm", Speech("A", "B"))
    messages, responses = (
        PROTOCOLS[p](client.port, "Be.", TOOLS) for p in ("messages", "responses")
    )
    for chat in (messages, responses):
        chat.say("Go.")
    counted = anthropic_sdk(client.port).messages.count_tokens(**messages.prompt())
    other = openai_sdk(client.port).responses.input_tokens.count(**responses.prompt())
    assert not client.heard
    assert counted.input_tokens == other.input_tokens == messages.ask(False).n_prompt


def prompt_of(client, messages, path=PATHS["chat"], **more):
    field = "input" if path == PATHS["responses"] else "messages"
    client.puppeteer.script.append(client.puppeteer.family.ends.split()[0])
    reply = finish(client.send({field: messages} | more, path))
    assert (reply.status, reply.error) == (200, "")
    return client.heard[-1].prompt


def calling(*names, arguments="{}", **more):
    calls = [
        {"id": n, "type": "function", "function": {"name": n, "arguments": arguments}}
        for n in names
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls, **more}


def result(name, text):
    return {"role": "tool", "tool_call_id": name, "content": text}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_message_is_shown_in_its_order_and_a_later_one_changes_no_earlier(saying, family):
    client = saying(family)
    messages = [
        {"role": "developer", "content": "N1"},
        {"role": "developer", "content": [{"type": "text", "text": "N2"}]},
        {"role": "user", "content": "N3"},
        calling("f", "g", arguments="", reasoning="N4"),
        result("f", "N5"),
        result("g", "N6"),
        {"role": "system", "content": "N7"},
        calling("f", reasoning="N8") | {"content": "N9"},
        result("f", "N10"),
        {"role": "system", "content": "N11"},
    ]
    tools = [{"type": "function", "function": {"name": "f"}}]
    first, second = (prompt_of(client, messages[:n], tools=tools) for n in (7, 10))
    places = [second.index(f"N{number}") for number in range(1, 12)]
    assert places == sorted(places) and second.count("developer") == 0
    assert second.startswith(first[: first.index("N7") + 2])
    assert ("g" if family != "gpt_oss" else "functions.g<|message|>N6") in second[places[3] :]


@pytest.mark.parametrize("family", ["qwen", "gemma", "gpt_oss"])
def test_reasoning_is_taken_back_under_any_name(saying, family):
    client = saying(family)
    names = "reasoning", "reasoning_content", "reasoning_text", "thinking"
    ways = [{name: "Hmm"} for name in names] + [{"reasoning_details": [{"text": "Hmm"}]}]
    prompts = {prompt_of(client, [*USER, calling("f", **way), result("f", "")]) for way in ways}
    assert len(prompts) == 1 and "Hmm" in prompts.pop()


def test_the_responses_route_takes_reasoning_back_from_any_of_its_fields(saying):
    client = saying("qwen", Speech("Hmm é", "", [WRITTEN]))
    body = {"input": "Go.", "include": ["reasoning.encrypted_content"]}
    thought, call = finish(client.send(body, PATHS["responses"])).body["output"]
    done = {"type": "function_call_output", "call_id": call["call_id"], "output": ""}
    ways = [{name: thought[name]} for name in ("content", "encrypted_content")]
    for way in [*ways, {"summary": [{"type": "summary_text", "text": "Hmm é"}]}]:
        history = [*USER, {"type": "reasoning", **way}, call, done]
        assert "<think>\nHmm é\n" in prompt_of(client, history, PATHS["responses"])


def test_a_result_of_no_call_is_shown_and_ends_no_tool_loop(saying):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm"}]}
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    done = {"type": "function_call_output", "call_id": "a", "output": "Done."}
    notice = {"type": "function_call_output", "name": "goal", "output": "N1"}
    prompt = prompt_of(saying("glm"), [notice, thought, call, done, notice], PATHS["responses"])
    assert prompt.count("goal:\n\nN1") == 2 and "Hmm" in prompt


def test_namespaced_and_custom_tools_come_and_go_under_their_own_names(saying):
    client = saying(
        "qwen", Speech("", "", [("goals__put", WRITTEN[1]), ("patch", {"input": "1\n"})])
    )
    inner = {"type": "function"} | TOOLS[0]
    tools = [
        {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [inner]},
        {"type": "custom", "name": "patch", "description": "Edits."},
    ]
    route = openai_sdk(client.port).responses
    events = list(route.create(model="gpt", input=USER, tools=tools, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    first, second = events[-1].response.output
    assert (first.namespace, first.name, json.loads(first.arguments)) == ("goals", *WRITTEN)
    assert (second.type, second.name, second.input) == ("custom_tool_call", "patch", "1\n")
    done = {"type": "custom_tool_call_output", "call_id": second.call_id, "output": "Done."}
    history, before = [*USER, first.to_dict(), second.to_dict(), done], client.heard[0]
    said = client.puppeteer.tokenizer.decode(before.reply, skip_special_tokens=False)
    assert prompt_of(client, history, PATHS["responses"], tools=tools).startswith(
        before.prompt + said
    )
    assert "Aims." in before.prompt


@pytest.mark.parametrize("family", ["qwen", "gpt_oss"])
def test_an_assistants_last_message_is_continued_on_the_messages_route(saying, family):
    client = saying(family, f" blue.{FAMILIES[family].ends.split()[0]}")
    begun = [*USER, {"role": "assistant", "content": "It is"}]
    reply = anthropic_sdk(client.port).messages.create(model="claude", messages=begun, max_tokens=9)
    assert [block.text for block in reply.content] == [" blue."]
    assert client.heard[0].prompt.endswith(("</think>\n\nIt is", "final<|message|>It is"))


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("qwen", {"-n": "all"}),
        ("qwen", {"-n": 2**60 + 1, "path": "null", "text": "a\n</parameter>\nb"}),
        ("qwen", {"-n": "inf", "other": [1, {"a": True}]}),
        ("glm", {"-n": "NaN", "path": "true", "text": "\tx \n"}),
        ("gemma", {"-n": [1, {"a b": None}], "path": "{a:1,b:None}", "text": '\\n"'}),
    ],
)
def test_a_call_is_given_as_it_was_written(saying, family, written):
    chat = PROTOCOLS["chat"](saying(family, Speech("", "", [("put", written)])).port, "", TOOLS)
    chat.say("Go.")
    answer = chat.ask(False)
    assert (answer.speech.calls, answer.reason) == ([("put", written)], "tool_calls")


def test_a_call_that_cannot_be_read_is_text_and_no_call(saying):
    client = saying("hermes", 'So:\n<tool_call>\n{"name": 3\n</tool_call><|im_end|>')
    (choice,) = client.send_chat(USER)["choices"]
    assert choice["message"] == {
        "role": "assistant",
        "content": 'So:\n<tool_call>\n{"name": 3\n</tool_call>',
    }
    assert choice["finish_reason"] == "stop"


def test_gpt_oss_may_name_its_tool_before_the_channel(saying):
    client = saying(
        "gpt_oss", ' to=functions.put<|channel|>commentary json<|message|>{"a": 1}<|call|>'
    )
    (call,) = client.send_chat(USER)["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "put", "arguments": '{"a": 1}'}


def test_a_chat_stream_is_as_the_spec_says(saying):
    client = saying("qwen", *[Speech("So.", "It is.", [WRITTEN, WRITTEN])] * 2)
    route, asked = openai_sdk(client.port).chat.completions, {"model": "a", "messages": USER}
    chunks = list(route.create(**asked, stream=True, stream_options={"include_usage": True}))
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    assert chunks[-1].choices == [] and chunks[-1].usage.completion_tokens_details.reasoning_tokens
    deltas = [chunk.choices[0].delta for chunk in chunks[:-1]]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert [call.index for delta in deltas for call in delta.tool_calls or ()] == [0, 1]
    with route.stream(**asked) as events:
        assert events.get_final_completion().choices[0].message.role == "assistant"


@protocols
@streams
def test_a_prompt_past_the_context_has_the_words_that_agents_look_for(saying, protocol, stream):
    reply = finish(saying("qwen").start_chat(protocol, "é " * 3000, 5, stream=stream))
    assert "exceeds the context window" in reply.error and "prompt is too long" in reply.error
    if protocol == "responses" and stream:
        assert reply.body["type"] == "response.failed"
        assert reply.body["response"]["error"]["code"] == "context_length_exceeded"
    else:
        assert reply.status == 400


def test_each_sdk_raises_its_own_errors(saying):
    port = saying("qwen").port
    with pytest.raises(openai.BadRequestError, match=r"previous_response_id.*whole history"):
        openai_sdk(port).responses.create(model="a", input="Go.", previous_response_id="resp_1")
    with pytest.raises(anthropic.NotFoundError) as caught:
        anthropic_sdk(port).messages.create(model="/no/such", messages=USER, max_tokens=1)
    assert caught.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(
    ("protocol", "more", "named"),
    [
        ("chat", {"audio": {"voice": "a"}}, "`audio`"),
        ("chat", {"modalities": ["audio"]}, "`modalities[0]`"),
        ("chat", {"guided_json": {"type": "object"}}, "`guided_json`"),
        ("chat", {"tools": [{"type": "custom", "custom": {}}]}, "`tools[0].type`"),
        ("chat", {"tool_choice": "required"}, "`tool_choice`"),
        ("chat", {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "'f'"),
        ("chat", {"reasoning_effort": "huge"}, "`reasoning_effort`"),
        ("chat", {"n": 129}, "`n`"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "`tools[0]"),
        ("messages", {"mcp_servers": [{}]}, "`mcp_servers`"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "pdf"}]}]}, "'pdf'"),
        ("messages", {"messages": [{"role": "user", "content": []}]}, "no message"),
        ("responses", {"tools": [{"type": "web_search"}]}, "'web_search'"),
        ("responses", {"background": True}, "`background`"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        ("responses", {"top_logprobs": 2}, "`top_logprobs`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_named(saying, protocol, more, named):
    reply = finish(saying("qwen").start_chat(protocol, "Go.", 1, **more))
    assert reply.status == 400 and named in reply.error


@protocols
def test_hints_are_accepted(saying, protocol):
    hints = {"store": False, "user": "a", "metadata": {"a": "b"}, "service_tier": "auto"}
    hints |= {"prompt_cache_key": "a", "context_management": {}, "previous_response_id": None}
    assert finish(saying("qwen").start_chat(protocol, "Go.", 1, **hints)).status == 200
