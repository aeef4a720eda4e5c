"""The usual names of a corpus's fields, and the layout of a record that they imply."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from dialogym.errors import DialogymError
from dialogym.settings import CorpusSettings


def _names(text: str) -> list[str]:
    """Each also without its underscores, which is what `dialogueID` and `parentMessageId` become."""
    return list(dict.fromkeys(form for name in text.split() for form in (name, name.replace("_", ""))))


# In each list, the first name that is present wins.
PROMPTS = "prompt query question instruction input".split()
_QUERIES = PROMPTS + "queries src post questions 问题 text utterance message context user human history prompts".split()
# An `answer` beside another reply is the key that it is checked by.
RESPONSES = (
    "response responses trg tgt reply completion output answer answers 回答 assistant bot target candidates".split()
)
EARLIER = ("context", "history")
CHOSEN = _names("chosen chosen_response response_chosen chosen_messages preferred_output")
REJECTED = _names("rejected rejected_response response_rejected rejected_messages non_preferred_output")
_PARTNERS = {"assistant": ["user", "human"], "bot": ["user", "human"], "target": ["source"]}
TURN_LISTS = "messages conversations conversation turns dialog dialogue utterances thread contents content".split()
CHATS = ("messages", "conversations", "conversation", "dialog", "dialogue")
CONVERSATION_IDS = _names(
    "conv_id conversation_id dialogue_id dialog_id message_tree_id thread_id session_id chat_id link_id"
)
TURN_NUMBERS = "utterance_idx turn turn_id turn_index turn_number utterance_id".split()
TEXTS = "content value text utterance message parts body".split()
KNOWN_NAMES = frozenset([*_QUERIES, *RESPONSES, "source", "id", "label"])
SPEAKERS = tuple(_names("role from speaker speaker_id speaker_name author author_id sender sender_name character"))
NAMES = _names("name user user_id user_name agent participant interlocutor caller person who nick nickname spk")
"""These tell a speaker only where they vary within a conversation: they may name its owner."""
MESSAGE_IDS = _names("message_id id utterance_id comment_id tweet_id uuid")
PARENT_IDS = _names(
    "parent_id parent_message_id reply_to reply_to_id in_reply_to in_response_to_tweet_id parent parent_uuid"
)
TIMES = _names("timestamp timestamp_ms created_at datetime date time")
REPLIES = ("replies", "children")
SPLITS = _names("split data_split dataset_split split_name partition")
SCORES = ("score", "rating", "scores", "ratings", "label")
LABELS = ("label", "kto_tag")
ROLES = {
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "agent", "bard", "bing"), "assistant"
    ),
    **dict.fromkeys("tool function observation ipython environment plugin code_interpreter".split(), "aside"),
    **dict.fromkeys(
        (
            f"{actor}{mark}{act}"
            for actor in ("tool", "function", "api", "search")
            for mark in "_- "
            for act in ("call", "calls", "use", "response", "result", "results", "output", "call_output")
        ),
        "aside",
    ),
    **dict.fromkeys(("system", "developer"), "system"),
}
NO_FLAGS = CorpusSettings()
NO_COLUMN = "none"
"""As the value of `--conversation-column` or `--label-column`, it says that the file has no such column."""
CONVERT = "Convert it to a CSV file with the columns conversation_id, speaker and text, or to JSON Lines."


class Layout(NamedTuple):
    kind: str
    """`pair`, `turns`, or `utterance`, where each row is one message."""
    fields: tuple[str, ...]
    """The query and the response; the list of turns; or any fields of the conversation's id, and the text."""


@lru_cache(1024)
def field_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def first_of(known: Iterable[str], names: Collection[str], given: str = "") -> str | None:
    """The `given` name, or else the first of the `known` ones, if it is among `names`."""
    return next((name for name in ([field_name(given)] if given else known) if name in names), None)


def require_distinct(place: str, names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DialogymError(f"{place}: two columns are called {twice[0]:.60}. Rename one.")


def pair_in(names: Collection[str], settings: CorpusSettings) -> tuple[str | None, str | None]:
    """The fields of the query and of the response."""
    response = first_of(CHOSEN + RESPONSES, names, settings.response_column)
    query = first_of(_PARTNERS.get(response or "", []) + _QUERIES, names, settings.query_column)
    if not response and "context" in names and query in ("context", "utterance") and not settings.response_column:
        return "context", first_of(("utterance", "ground_truth_utterance"), names)  # as in response selection
    return query, response


def layout_of(names: Collection[str], settings: CorpusSettings) -> Layout | None:
    by_message = bool(settings.conversation_column or settings.speaker_column)
    by_pair = bool(settings.query_column or settings.response_column)
    query, response = pair_in(names, settings)
    turns = first_of(TURN_LISTS, names, settings.turns_column)
    is_chat = turns in TURN_LISTS[:2] and not by_pair
    pair = Layout("pair", (query, response)) if query and response else None
    is_plain = pair and response != "utterance" and not (is_chat or by_message)  # an utterance may be one message
    if by_pair or (is_plain and not settings.turns_column):
        return None if settings.turns_column else pair
    text = first_of(TEXTS, names, settings.turns_column)
    if text and (by_message or turns in (None, text)) and (layout := _layout_of_message(names, text, settings)):
        return layout
    if by_message or (settings.turns_column and not turns):
        return None
    whole = turns or first_of(CHOSEN, names)
    return Layout("turns", (whole,)) if whole else pair


def _layout_of_message(names: Collection[str], text: str, settings: CorpusSettings) -> Layout | None:
    speaker = first_of((*SPEAKERS, *NAMES), names, settings.speaker_column)
    given = settings.conversation_column
    if given:
        ids = [] if given == NO_COLUMN else [*map(field_name, given.split(","))]
    else:  # ids may start again in each folder or split
        found = first_of(CONVERSATION_IDS, names)
        ids = [name for name in ("folder", *SPLITS, found) if name in names] if found else []
    if not all(name in names for name in ids) or (settings.speaker_column and not speaker):
        return None
    return Layout("utterance", (*ids, text)) if ids or speaker or given or first_of(PARENT_IDS, names) else None


def given_columns(settings: CorpusSettings) -> list[str]:
    """Those that the flags name."""
    names = [settings.query_column, settings.response_column, settings.turns_column, settings.speaker_column]
    names += [*settings.conversation_column.split(","), settings.label_column]
    return [name for name in names if name not in ("", NO_COLUMN)]


def unknown_fields(place: str, names: Iterable[str], settings: CorpusSettings) -> DialogymError:
    wanted = " and ".join(f'"{name}"' for name in given_columns(settings))
    wanted = wanted or '"query" and "response", a list of turns, or "speaker" and "text"'
    return DialogymError(
        f"{place}: expected {wanted}, and found {', '.join(map(repr, names)) or 'nothing':.200}. "
        "Name the right ones by --query-column and --response-column, or by --turns-column. Where each row is one "
        "message, --turns-column names its text, beside --speaker-column and --conversation-column."
    )
