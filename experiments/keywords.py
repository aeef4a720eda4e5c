"""Train RGRW's response weight, colour sentences by it, and test it as a detector of keywords.

Without DIR, it trains a new one into --out, with the paper's Figure 3. Pairs are odd/even, as in the paper.

Example: dialogym keywords --out runs/weight --show "Orange or gold, pick one"
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from dialogym.corpus.text import split_cased
from dialogym.errors import DialogymError
from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display
from dialogym.reports.summary import Table
from dialogym.reports.tables import print_table
from dialogym.reports.terminal import console, plain
from dialogym.runs.folder import fresh_path
from dialogym.settings import CorpusSettings, RunSettings, Settings, WeightSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("keywords", __doc__, "data rgrw_encoder weight_steps size seed device", {"pairing": "alternate"})
    parser.add_argument("folder", metavar="DIR", nargs="?", help="a trained response weight")
    parser.add_argument("--out", metavar="DIR", help="the folder to make (default: a new one under runs/)")
    parser.add_argument("--show", metavar="SENTENCE", action="append", help="colour it by the weights; may repeat")
    parser.add_argument("--evaluate", metavar="FILE", help='JSON Lines with "text" and "keywords"')
    parser.add_argument("--json", action="store_true", help="print the evaluation as JSON")
    parser.add_config()
    parser.add_settings(WeightSettings, CorpusSettings)
    parser.add_settings(RunSettings, only=("size", "seed", "device", "precision"))
    options = parser.options(argv)
    folder, out, as_json = options.pop("folder", None), options.pop("out", None), options.pop("json", False)
    sentences, file = options.pop("show", []), options.pop("evaluate", None)
    if folder and (out or options.keys() - {"device"}):
        raise DialogymError(f"{folder} is trained already. Leave it out to train anew, or leave out the settings.")
    if folder and not (sentences or file):
        raise DialogymError("Say what to do with it: --show SENTENCE or --evaluate FILE.")

    from dialogym.jobs.keywords import evaluate_keywords, read_keywords, train_keywords
    from dialogym.models.devices import pick_device
    from dialogym.models.response_weight import ResponseWeight

    settings, test = Settings.resolve({"pairing": "alternate"}, options), read_keywords(file) if file else None
    path = Path(folder or out).expanduser() if folder or out else fresh_path("keywords")
    if not folder:
        with display() as progress:
            train_keywords(path, settings, progress)
            progress.note(f"The response weight is in {path}, and Figure 3 in {path / 'figure3.png'}.")
    weight = ResponseWeight.load(path).to(pick_device(settings.device))
    for words in map(split_cased, sentences or ([] if file else ["Orange or gold, pick one"])):
        console().print(_coloured(words, weight.of_words([words])[0].tolist()))
    if test:
        results = evaluate_keywords(path, weight, *test)
        print(json.dumps(results, indent=1)) if as_json else _print(results, len(test[0]))


def _coloured(words: list[str], weights: list[float]) -> Text:
    """Each word on a yellow as deep as its weight, with the number beside it."""
    most = max([1e-9, *weights])
    parts = (
        plain(word, f"black on rgb(255,{255 - int(70 * value / most)},{255 - int(255 * value / most)})")
        + Text(f"\N{NO-BREAK SPACE}{value:.2f}", "dim")
        for word, value in zip(words, weights, strict=True)
    )
    return Text("  ").join(parts)


def _print(results: Mapping[str, Any], texts: int) -> None:
    cells = ("{precision:.1f}", "{recall:.1f}", "{f1:.1f}", "{interval[0]:.1f}–{interval[1]:.1f}")
    rows = [[name, *(cell.format(**row) for cell in cells)] for name, row in results.items()]
    heads = ["", "precision", "recall", "F1", "95% interval"]
    print_table(Table(f"The top four words of {texts:,} texts", heads, rows))


if __name__ == "__main__":
    main()
