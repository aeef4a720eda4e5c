"""Turning a dialogue into the ids that a chat model continues."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError

from dialogym.corpus.dialogues import TAGS, Dialogue, Message, closing_tag, split_thought
from dialogym.corpus.tool_calls import FORM, TOOLS, as_plain, tools_of
from dialogym.errors import DialogymError
from dialogym.models.call_forms import SHORT, CallForm, shortened
from dialogym.models.language import end_tokens, special_tokens, token_count
from dialogym.models.tokens import shared_length

TRANSCRIPT = (
    "{{ start }}{% for message in messages %}"
    "{{ '' if message['role'] == 'system' else message['role'] | capitalize ~ ': ' }}{{ message['content'] ~ '\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
"""For a base model, which has no template. A line break ends its turn."""
_THINKING_OFF = {"enable_thinking": False, "thinking": False, "thinking_mode": "chat"}
"""Templates name the switch differently, and ignore the names that they do not know."""
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TAIL = 32  # tokens: enough for the end of a prompt to hold a whole tag


class Template:
    """The tokenizer's own chat template, with the tokens that end a turn and those that may not be written."""

    def __init__(
        self, config: Any, tokenizer: Any, template_keywords: Mapping[str, Any] | None = None, today: str = ""
    ) -> None:
        """Thinking is off unless the keywords set it. `today` is an ISO date, which replaces the template's clock."""
        self.tokenizer, self.size = tokenizer, token_count(config, tokenizer)
        given = dict(template_keywords or {})
        self.keywords = given if given.keys() & _THINKING_OFF else _THINKING_OFF | given
        """All that `apply_chat_template` is given beside the dialogue."""
        if today and tokenizer.chat_template:  # a function cannot be passed to a template, so its calls are replaced
            day, source = date.fromisoformat(today), tokenizer.get_chat_template()
            self.keywords["chat_template"] = _CLOCK.sub(lambda call: repr(day.strftime(call[2])), source)
        special, ends = special_tokens(config, tokenizer), end_tokens(config, tokenizer)
        names = {*tokenizer.convert_ids_to_tokens(special), *tokenizer.all_special_tokens}
        self._names = re.compile("|".join(map(re.escape, names)))
        inside: list[int] = []
        if not tokenizer.chat_template:
            start = tokenizer.bos_token_id in tokenizer("a")["input_ids"][:1]
            tokenizer.chat_template = TRANSCRIPT.replace("start", "bos_token" if start else "''")
            pieces = tokenizer.batch_decode([[index] for index in range(self.size)])
            ends += [index for index, piece in enumerate(pieces) if "\n" in piece]
        else:  # some models declare only the end of a document, and not the token with which the template ends a turn
            inside, after = ([index for index in part if index in special] for part in self._own_turn())
            ends += [index for index in after if index not in inside][:1]
        self.ends = list(dict.fromkeys([index for index in ends if index not in inside] or ends))
        tags, named = [*TAGS, *TAGS.values()], zip(special, tokenizer.convert_ids_to_tokens(special), strict=True)
        self._marks = {*inside, *(index for index, name in named if any(tag.startswith(name) for tag in tags))}
        self.banned = [index for index in special if index not in self.ends and index not in self._marks]
        self._unwritten = set(special) - self._marks
        self._calls: CallForm | None = None
        self._tools: list[dict[str, Any]] = []

    def _own_turn(self) -> tuple[list[int], list[int]]:
        """What the template writes for a turn with reasoning: from the prompt's end to the reply, and after that."""
        asked = [{"role": "user", "content": "~a~"}]
        answer = {"role": "assistant", "content": "~b~", "thinking": "c", "reasoning_content": "c"}
        prompt = render(self.tokenizer, asked, True, self.keywords).rpartition("~a~")[2]
        whole = render(self.tokenizer, [*asked, answer], False, self.keywords).rpartition("~a~")[2]
        before, found, after = whole.partition("~b~")
        ids = self._encode(before) if found else []
        return ids[shared_length(self._encode(prompt), ids) :], self._encode(after)

    def prompt(self, dialogue: Sequence[Message]) -> list[int]:
        return self._encode(self.rendered(dialogue))

    def rendered(self, dialogue: Sequence[Message]) -> str:
        """A special token's name in a message stays text: a space of no width breaks it up."""
        messages = self._as_text([*dialogue])
        if (tools := tools_of(dialogue)) and (text := self._use(tools).rendered(messages, tools)):
            return text
        # A template that knows nothing of calls would drop them without a word.
        has_calls = any("tool_calls" in message for message in messages)
        if tools or (has_calls and "tool_calls" not in str(self.tokenizer.chat_template)):
            spelled = Dialogue((self.spelled(message, tools) for message in messages), {TOOLS: tools})
            messages = as_plain(spelled, FORM if self._calls and self._calls.is_native else SHORT)
        return render(self.tokenizer, messages, True, self.keywords)

    def spelled(self, message: Message, tools: list[dict[str, Any]]) -> Message:
        """With any calls in the short form, if the model is told its tools in that."""
        return shortened(message) if tools and not self._use(tools).is_native else message

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._names.sub(lambda name: f"{name[0][0]}\u200b{name[0][1:]}", value)
        if isinstance(value, dict):
            return {key: part if key == "role" else self._as_text(part) for key, part in value.items()}
        return [*map(self._as_text, value)] if isinstance(value, list) else value

    def _use(self, tools: list[dict[str, Any]]) -> CallForm:
        """From the first dialogue with tools on, the model may write the special tokens that a call is made of."""
        if not self._calls:
            self._calls = CallForm(self.tokenizer, self.keywords)
            needed = {*self._calls.ids} - {*self.ends, self.tokenizer.unk_token_id}
            self.banned = [index for index in self.banned if index not in needed]
            self._unwritten -= needed
        self._tools = tools
        return self._calls

    def text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def split(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> tuple[str, str]:
        """The reasoning and the reply in what a model wrote after a prompt, which may have opened the thought."""
        parts = split_thought(self._written(prompt_ids, ids))
        thought, reply = (self._names.sub(self._unless_mark, part).strip() for part in parts)
        if self._calls:
            reply = self._calls.read(prompt_ids, ids, self._tools) or self._calls.expanded(reply)
        return thought, reply

    def up_to_reply(self, prompt_ids: list[int], ids: list[int]) -> list[int]:
        """The prompt and all of `ids` that comes before the reply. A thought that they leave open is closed."""
        ids = [index for index in ids if index not in self.ends]
        while self.split(prompt_ids, ids)[1]:
            ids.pop()
        closing = closing_tag(self._written(prompt_ids, ids))
        return prompt_ids + ids + self._encode(f"\n{closing}\n\n" if closing.startswith("</") else closing)

    def opening_tag(self, prompt_ids: Sequence[int]) -> str:
        """The tag with which the prompt ends, if it leaves the model in a thought."""
        tail = self.tokenizer.decode(prompt_ids[-_TAIL:]).rstrip()
        return next((tag for tag in TAGS if tail.endswith(tag)), "")

    def _written(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> str:
        return self.opening_tag(prompt_ids) + self.tokenizer.decode([i for i in ids if i not in self._unwritten])

    def _unless_mark(self, name: re.Match[str]) -> str:
        return "" if self.tokenizer.convert_tokens_to_ids(name[0]) in self._marks else name[0]

    def first_tokens(self, options: Sequence[str]) -> list[list[int]]:
        """The first token of each option that is not a mere space: one list with a space before them, one without."""
        spellings = [[self._encode(gap + option) for option in options] for gap in (" ", "")]
        return [[next((index for index in ids if self.text([index])), ids[0]) for ids in row] for row in spellings]

    def _encode(self, text: str) -> list[int]:
        return [index for index in self.tokenizer(text, add_special_tokens=False)["input_ids"] if index < self.size]


def render(tokenizer: Any, messages: list[Message], to_continue: bool, keywords: Mapping[str, Any] = {}) -> str:
    def apply(attempt: list[Message]) -> str:
        return tokenizer.apply_chat_template(attempt, tokenize=False, add_generation_prompt=to_continue, **keywords)

    filled = [m if m["content"].strip() else m | {"content": "..."} for m in messages]  # Mistral's wants no empty turn
    reason: object = "it drops the system message"
    for attempt in (messages, _alternating(messages), filled, _alternating(filled)):
        marked = [m | {"content": m["content"] + "~"} if m["role"] == "system" else m for m in attempt]
        try:
            text = apply(attempt)
            if marked == attempt or apply(marked) != text:  # some templates drop a system message without a word
                return text
        except (TemplateError, TypeError) as error:
            reason = error
    raise DialogymError(f"The chat template of {tokenizer.name_or_path} refuses this dialogue: {reason}")


def _alternating(messages: list[Message]) -> list[Message]:
    """For a template that knows no system message, or wants the user to begin and the two sides to take turns."""
    joined = [{"role": "user", "content": "Hello."}] if messages[0]["role"] == "assistant" else []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        earlier = f"{joined.pop()['content']}\n\n" if joined and joined[-1]["role"] == role else ""
        joined.append({"role": role, "content": earlier + message["content"]})
    return joined
