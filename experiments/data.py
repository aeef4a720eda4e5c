"""Say what was read from a corpus, and what was left out and why.

Example: dialogym data chats.csv"""

import io
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from dialogym.corpus.corpus import SPLITS
from dialogym.corpus.prepare import survey
from dialogym.corpus.readers import read_conversations
from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display
from dialogym.reports.summary import Table
from dialogym.reports.tables import print_table
from dialogym.reports.terminal import console, plain
from dialogym.settings import CorpusSettings, Settings

_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}  # JSON allows these controls


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser(
        "data",
        __doc__,
        "format query_column response_column turns_column speaker_column conversation_column label_column "
        "delimiter encoding max_length",
    )
    parser.add_argument("paths", metavar="PATH", nargs="*", help="files or folders (default: the built-in corpus)")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--pairs", action="store_true", help="print every pair, before any filter, as JSON Lines")
    shown.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_config()
    parser.add_settings(CorpusSettings)
    options = parser.options(argv)
    as_pairs, as_json = options.pop("pairs", False), options.pop("json", False)
    options["data"] = options.pop("paths", []) + options.get("data", [])
    settings = Settings.resolve({name: options[name] for name in options if name in Settings.model_fields})

    if as_pairs:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        for conversation in read_conversations(settings, lambda note: print(note, file=sys.stderr)):
            for start in conversation.pair_starts(settings.pairing):
                pair = {"query": conversation.turns[start], "response": conversation.turns[start + 1]}
                print(json.dumps(pair, ensure_ascii=False).translate(_ESCAPES))
        return
    with display() as progress:
        found = survey(settings, progress)
    print(json.dumps(found, indent=1)) if as_json else _print(found)


def _print(found: Mapping[str, Any]) -> None:
    screen = console()
    for file in found["files"]:
        screen.print(plain(file["name"], "bold"), soft_wrap=True)
        splits = ", ".join(f"{split} {pairs:,}" for split, pairs in file["splits"].items())
        facts = file.get("read_as", {}) | {
            "read": f"{file['pairs']:,} pairs in {file['conversations']:,} conversations",
            "its own splits": splits or "none",
        }
        facts |= dict(zip(("first query", "first response"), file["first_pair"] or (), strict=False))
        for label, text in facts.items():
            screen.print(plain(f"  {label:<16}", "dim") + plain(text[:200]), no_wrap=True, overflow="ellipsis")
    for name, reason in found["files_passed_over"].items():
        screen.print(plain(f"Passed over {name}: {reason}", "dim"), soft_wrap=True)
    screen.print()
    kept = {split: found["counts"][split] for split in SPLITS}
    tables = {f"Kept, of {found['counts']['pairs']:,} pairs": kept, "Left out": found["left_out"]}
    for title, rows in (tables | ({"Merged": found["merged"]} if found["merged"] else {})).items():
        counts = [(label, f"{number:,}") for label, number in rows.items() or [("nothing", 0)]]
        print_table(Table("", (title, ""), counts))
    for note in filter(None, (*found["notes"], found["problem"])):
        screen.print(plain(note, "yellow"), soft_wrap=True)


if __name__ == "__main__":
    main()
