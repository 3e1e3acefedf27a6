"""From a query's messages or texts to tokens. This runs in a thread of the request's own."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from ..lm.text import ModelText
from ..model.images import Image
from . import history, images
from .errors import Refusal, too_long
from .habits import EFFORTS, Habits, n_common
from .query import ChatMessage, Query
from .syntax import HARMONY_TEXT, TEXT, Syntax
from .turns import Turns

MOST_MESSAGES = 4096  # Some templates take time with the square of their number.

log = logging.getLogger("kvcache")
_CHARACTERS_PER_TOKEN = 32  # Text averages about 4. Past this it is refused without tokenizing.
_TOKENS_WITHOUT_CAPACITY = 2**18  # stands in for it, in that limit alone
_TAIL = 11  # tokens, within which a prompt opens the reply's reasoning
_AFTER_HEADER = 4  # tokens, within which a reply with reasoning leaves one without
_HARMONY_EFFORTS = "low", "medium", "high"
# For a model without a template, as mlx-lm's server has it. "stop" follows each message.
_ROLES = {
    "system": "ASSISTANT's RULE: ",
    "user": "USER: ",
    "assistant": "ASSISTANT: ",
    "stop": "\n",
}


@dataclass
class Prompt:
    tokens: list[int]
    state: str | None = None
    """The one that the reply starts in, or None if it is plain text."""
    may_think: bool = False
    images: Sequence[Image] = ()
    system_end: int = 0
    marks: Sequence[int] = ()
    begun: Sequence[int] = ()
    """The last tokens, if the reply goes on in the middle of a text."""
    messages: Sequence[ChatMessage] = ()


class Prompter:
    """Makes the prompts of one model. It holds no weights, and any thread may use it."""

    def __init__(self, text: ModelText, syntax: Syntax, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._processor = text.tokenizer, text.processor
        self._syntax, self._arguments = syntax, arguments
        self._habits = Habits(text.tokenizer, text.processor)
        self._turns = Turns(text.tokenizer, syntax.ends)

    def prompts(self, query: Query, capacity: int | None, hides_tools: bool) -> list[Prompt]:
        """Raises Refusal, and nothing else."""
        _check_size(query, capacity)
        try:
            if query.prompts:
                encode = self._tokenizer.encode
                return [Prompt(encode(p) if isinstance(p, str) else p) for p in query.prompts]
            return [self._chat(query, [] if hides_tools else query.tool_use.tools, capacity)]
        except Refusal:
            raise
        except Exception as error:  # Templates and tokenizers raise whatever they like.
            raise Refusal(f"The prompt cannot be read: {type(error).__name__}: {error}") from None

    def _chat(self, query: Query, tools: list[dict[str, Any]], capacity: int | None) -> Prompt:
        messages = history.plain(query.messages, query.separator)
        if images.urls_in(messages):
            images.require(self._processor if self._tokenizer.has_chat_template else None)
        if tools and not self._habits.tools and query.tool_use.mode != "none":
            raise Refusal("`tools` cannot be used, since the model's chat template shows none.")
        if not self._tokenizer.has_chat_template:
            text = _without_template(messages, query.role_mapping or _ROLES) + query.reply_start
            return Prompt(self._tokenizer.encode(text), TEXT)
        messages, options = history.fitted(messages, self._habits), self._options(query, tools)
        tokenizer = self._turns.under(query.body.cache_salt)
        options["add_generation_prompt"] = True
        if images.urls_in(messages):
            prompt = self._with_images(query, messages, options, capacity)
        else:
            prompt = Prompt(tokenizer.apply_chat_template(messages, **options))
        if messages[-1]["role"] == "user":
            self._mark(prompt, messages, tokenizer, options)
        prompt.messages, prompt.may_think = messages, options.get("enable_thinking", True)
        prompt.state = self._syntax.state_after(self._tokenizer.decode(prompt.tokens[-_TAIL:]))
        if query.reply_start:
            self._begin_reply(prompt, query.reply_start)
        return prompt

    def _with_images(
        self,
        query: Query,
        messages: list[ChatMessage],
        options: dict[str, Any],
        capacity: int | None,
    ) -> Prompt:
        processor = images.require(self._processor)
        encode = partial(self._turns.encode, query.body.cache_salt)
        try:
            urls = images.inline(
                images.urls_in(messages), query.fetches_images and processor.fetches
            )
            messages, options = processor.escaped([messages, options])
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
            tokens, found = processor.prompt(text, urls, encode, capacity)
        except OverflowError as error:
            raise too_long(str(error), "--capacity") from None
        except ValueError as error:
            raise Refusal(str(error)) from None
        return Prompt(tokens, images=found)

    def _options(self, query: Query, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """The template's arguments."""
        options, effort, thinking = dict(self._arguments), query.effort, query.thinking
        if query.reply_start or thinking is False:
            effort, thinking = "none", False
        elif thinking is None and effort is not None:
            thinking = effort != "none"
        if thinking is not None:
            options["enable_thinking"] = thinking and self._syntax.markers.think is not None
        if effort is not None:
            known = _HARMONY_EFFORTS if self._syntax.is_harmony else self._habits.efforts
            wanted = EFFORTS.index(effort)
            nearest = min(known, key=lambda e: abs(EFFORTS.index(e) - wanted), default=effort)
            options["reasoning_effort"] = nearest
        if tools and not self._habits.tools_without_description:
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        return options | query.body.chat_template_kwargs | {"tools": tools or None}

    def _mark(
        self, prompt: Prompt, messages: list[ChatMessage], tokenizer: Any, options: dict[str, Any]
    ) -> None:
        """Where other prompts may branch off: after the system prompt, and before reasoning."""
        if system := list(takewhile(lambda message: message["role"] == "system", messages)):
            alone = [*system, {"role": "user", "content": ""}]
            tokens = tokenizer.apply_chat_template(
                alone, **options | {"add_generation_prompt": False}
            )
            prompt.system_end = n_common(tokens, prompt.tokens)
        if self._syntax.markers.think:
            at = self._tokenizer.rfind_think_start(prompt.tokens, start=len(prompt.tokens) - _TAIL)
            prompt.marks = [at] if at >= 0 else []

    def _begin_reply(self, prompt: Prompt, text: str) -> None:
        think = self._syntax.markers.think
        opening = HARMONY_TEXT if self._syntax.is_harmony else ""
        if prompt.state != TEXT and not opening:
            if think is None:
                raise Refusal("This model cannot go on from an assistant's message at the end.")
            opening = think[1]
        prompt.begun = self._tokenizer.encode(opening + text, add_special_tokens=False)
        prompt.tokens, prompt.state = [*prompt.tokens, *prompt.begun], TEXT

    def why_no_more(self, prompt: Prompt, why: str, differs_at: int | None) -> str:
        """The engine's reason that no more of a prompt was reused, with the template's part."""
        if differs_at is None:
            return why
        tokens, decode, habits = prompt.tokens, self._tokenizer.decode, self._habits
        if log.isEnabledFor(logging.DEBUG):
            near = decode(tokens[max(differs_at - 16, 0) : differs_at + 16])
            log.debug("The prompt differs in %r", near)
        if prompt.messages and differs_at in habits.openings:
            return "nothing stored starts this way"
        think = self._syntax.markers.think
        replies = [message for message in prompt.messages if message["role"] == "assistant"]
        if not replies or not (think or self._syntax.is_harmony):
            return why
        header = (
            habits.reply_header.partition(think[0])[0] if think else habits.reply_header
        ).strip()
        ends = range(max(differs_at - _AFTER_HEADER, 0), differs_at + 1)
        if not header or not any(
            decode(tokens[max(end - _TAIL, 0) : end]).rstrip().endswith(header) for end in ends
        ):
            return why
        in_loop = prompt.messages[-1]["role"] == "tool"
        if not (habits.keeps_reasoning_of_calls if in_loop else habits.keeps_reasoning_of_turns):
            return f"{why}, where the chat template drops the reasoning of an earlier reply"
        if "reasoning" not in replies[-1]:
            return f"{why}, where the client sent a reply back without its reasoning"
        return why


def _without_template(messages: list[ChatMessage], roles: dict[str, str]) -> str:
    stop = roles.get("stop", "")
    turns = [f"{roles.get(message['role'], '')}{message['content']}{stop}" for message in messages]
    return "".join([*turns, roles.get("assistant", "")]).rstrip()


def _check_size(query: Query, capacity: int | None) -> None:
    if not (query.messages or query.prompts):
        raise Refusal("The request has no message to reply to.")
    if (n_messages := len(query.messages)) > MOST_MESSAGES:
        raise too_long(f"It has {n_messages:,} messages. The limit is {MOST_MESSAGES:,}.", None)
    written = query.messages, query.tool_use.tools, query.reply_start, query.role_mapping
    size = _n_characters([*written, query.body.chat_template_kwargs])
    size = max([size, *map(len, query.prompts)])
    if size > (most := _CHARACTERS_PER_TOKEN * (capacity or _TOKENS_WITHOUT_CAPACITY)):
        problem = f"It has {size:,} characters. The limit is {most:,}."
        raise too_long(problem, "--capacity" if capacity else None)


def _n_characters(values: list[Any]) -> int:
    """Of all that a template may write out. Images are not among it."""
    size = 0
    for value in values:  # The list grows as it is read.
        if type(value) is dict:
            values += value
            values += [item for key, item in value.items() if key not in ("image", "image_url")]
        elif type(value) is list:
            values += value
        size += len(value) if type(value) is str else 1
    return size
