"""Renders a chat with the tokenizer's template, and finds what the assistant says in the result.

Few templates mark that, and some rewrite earlier turns, so the text of a shorter chat need not
begin that of a longer one. A turn is therefore found by rendering the whole chat again with a probe
in that turn's place: what comes before and after the probe frames the turn. The probe is a bare
answer, so that the turn's thoughts and tool calls fall inside the frame.
"""

import datetime
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

Message = dict[str, Any]
Span = tuple[int, int]  # of characters
_PROBE = "tpnorm-7c1e94-probe"
_CALL_FIELDS = ("tool_calls", "function_call")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_OPEN_MARKER = re.compile(r"<[^<>\s]*\Z")
_ANSWER = {"role": "assistant", "content": _PROBE}
# Some templates print today's date, and a run must have the same tokens on the day that it resumes.
_DATE = datetime.datetime(2025, 1, 1)


class Chat(NamedTuple):
    messages: list[Message]
    counted: list[int]  # which of them count in the loss
    tools: Any = None
    variables: dict[str, Any] | None = None  # for the template, such as `enable_thinking`


class ChatTemplate:
    def __init__(self, pretrained: Any, template: str | None) -> None:
        """With no `template`, the tokenizer's own."""
        self._pretrained, self._template = pretrained, template
        self.text = pretrained.chat_template if template is None else template
        self.special_tokens = pretrained.special_tokens_map  # which a template may print
        added = pretrained.backend_tokenizer.get_added_tokens_decoder().values()
        self._special = _any_of([token.content for token in added if token.special])
        self._added = _any_of([token.content for token in added if token.content.strip()])

    def render(self, chat: Chat) -> str:
        text = self._fill_template(chat, chat.messages)
        for field in _CALL_FIELDS:
            if not any(message.get(field) for message in chat.messages):
                continue
            bare = [{k: v for k, v in m.items() if k != field} for m in chat.messages]
            if self._attempt(chat, bare) == text:
                raise ValueError(
                    f"the chat template leaves out its {field}. Name one that has them with "
                    "--chat-template, or write the calls into the content"
                )
        return text

    def drops_tools(self, chat: Chat, text: str) -> bool:
        """Whether `text`, the chat's rendering, says nothing of the tools that it offers."""
        return bool(chat.tools) and self._attempt(chat._replace(tools=None), chat.messages) == text

    def end_of_turn(self) -> str | None:
        """The added token with which the assistant ends its turn, if it has one."""
        text = self.render(Chat([{"role": "user", "content": "Hi"}, _ANSWER], counted=[1]))
        found = self._first_mark(text.partition(_PROBE)[2])
        return None if found is None else found[0]

    def spans(self, chat: Chat, text: str) -> list[Span]:
        """Where the counted turns are in `text`, the chat's rendering, each with its closing."""
        return [self._span(chat, index, text) for index in chat.counted]

    def _fill_template(self, chat: Chat, messages: list[Message], prompting: bool = False) -> str:
        """Render `messages` in place of the chat's own."""
        if not self.text:
            raise ValueError(
                "this is a chat, but the tokenizer has no chat template: name one with "
                "--chat-template"
            )
        try:
            return self._pretrained.apply_chat_template(
                messages,
                tools=chat.tools,
                chat_template=self._template,
                add_generation_prompt=prompting,
                tokenize=False,
                strftime_now=_DATE.strftime,
                **chat.variables or {},
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template fails on it: {error}") from error

    def _attempt(self, chat: Chat, messages: list[Message], prompting: bool = False) -> str:
        """Empty if the template refuses these messages, which are not the data's own."""
        try:
            return self._fill_template(chat, messages, prompting)
        except ValueError:
            return ""

    def _frame(self, chat: Chat, messages: list[Message]) -> tuple[str, str] | None:
        """What comes before and after the probe in `messages`, if it is shown once."""
        before, *after = self._attempt(chat, messages).split(_PROBE)
        return (before, after[0]) if len(after) == 1 else None

    def _span(self, chat: Chat, index: int, text: str) -> Span:
        earlier, later = chat.messages[:index], chat.messages[index + 1 :]
        as_last = self._frame(chat, [*earlier, _ANSWER])
        in_place = self._frame(chat, [*earlier, _ANSWER, *later]) if later else as_last
        if as_last is None:
            raise _cannot_tell(index)
        start = self._start(chat, index, text, before=(in_place or as_last)[0])

        def stops() -> Iterator[int]:
            if in_place is not None and text.endswith(after := in_place[1]):
                closing = self._closing(chat, after, as_last[1])
                if closing is not None:
                    yield len(text) - len(after) + len(closing)
            # A tool call may close in its own way, or its result may need it.
            alone = self._attempt(chat, chat.messages[: index + 1])
            marks = list(self._added.finditer(alone, start))
            if marks and text.startswith(alone[: marks[-1].end()]):
                yield marks[-1].end()

        limit = self._start_of_result(chat, index) or len(text)
        for stop in stops():
            if start < stop <= limit:
                return start, stop
        raise _cannot_tell(index)

    def _start(self, chat: Chat, index: int, text: str, before: str) -> int:
        """After the generation prompt, or else where a bare answer would start."""
        earlier = chat.messages[:index]
        history = self._attempt(chat, earlier)
        prompt = self._attempt(chat, earlier, prompting=True)
        if prompt and prompt != history and text.startswith(prompt):
            return len(prompt)
        if text.startswith(before):
            return len(before)
        # A bare answer gets empty thoughts, where this turn has its own.
        shared = os.path.commonprefix([text, before])  # noqa: RUF071
        shared = _OPEN_MARKER.sub("", shared)  # as where <think> and </think> part
        if history and shared.startswith(history):
            return len(shared)
        raise _cannot_tell(index)

    def _start_of_result(self, chat: Chat, index: int) -> int | None:
        """Some templates print a tool's result inside the turn that called it."""
        messages = list(chat.messages)
        if index + 1 == len(messages) or messages[index + 1]["role"] != "tool":
            return None
        messages[index + 1] = {**messages[index + 1], "content": _PROBE}
        frame = self._frame(chat, messages)
        return None if frame is None else len(frame[0])

    def _first_mark(self, text: str) -> re.Match[str] | None:
        """Not every tokenizer flags its end of turn as special."""
        return self._special.search(text) or self._added.search(text)

    def _closing(self, chat: Chat, after: str, as_last_turn: str) -> str | None:
        """The start of `after` that belongs to the turn and not to the next, if that is clear."""
        last, own = self._first_mark(as_last_turn), self._first_mark(after)
        closing = as_last_turn if last is None else as_last_turn[: last.end()]
        if after.startswith(closing):
            return closing
        # The last turn closes in another way. This one may then close as a user's does.
        _, of_user = self._frame(chat, [{"role": "user", "content": _PROBE}]) or ("", "")
        if last and own and own[0] in of_user and closing[: last.start()] == after[: own.start()]:
            return after[: own.end()]
        ordinary = after if own is None else after[: own.start()]
        unmarked = closing if last is None else closing[: last.start()]
        shared = os.path.commonprefix([unmarked, ordinary])  # noqa: RUF071
        if shared == ordinary:
            return shared
        if unmarked[len(shared) :].strip():  # they may have parted inside a marker that is no token
            return None
        # With nothing in common, what follows may close this turn or open the next.
        return shared if shared or ordinary.isspace() else None


def drops_thoughts(chat: Chat, text: str) -> bool:
    """Whether `text`, the chat's rendering, lacks the thoughts of its final answer.

    Those of earlier turns are not asked for: templates drop them on purpose.
    """
    if not chat.counted:
        return False
    answer = chat.messages[chat.counted[-1]]
    thoughts = [answer.get(field) for field in _THOUGHT_FIELDS]
    if "</think>" in answer["content"]:
        thoughts.append(answer["content"].partition("</think>")[0].rpartition("<think>")[2])
    return any(isinstance(thought, str) and thought.strip() not in text for thought in thoughts)


def _any_of(words: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def _cannot_tell(index: int) -> ValueError:
    return ValueError(
        f"cannot tell where the chat template puts message {index + 1}, which is the assistant's. "
        "Name another template with --chat-template, or pass --train-on-all-tokens"
    )
