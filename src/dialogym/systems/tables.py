"""The papers' tables as plain text cells, for the terminal and the page alike."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dialogym.reports.summary import Table, copies_left_out
from dialogym.reports.tables import print_table
from dialogym.reports.terminal import console, plain
from dialogym.systems.settings import RGRW_RIVALS

Results = Mapping[str, Any]
Rows = Mapping[str, Mapping[str, Any]]
# figure: (its head, its digits)
_COLUMNS = {
    "human_score": ("human score", 2), "critic": ("critic", 3), "dist1": ("dist-1", 3), "dist2": ("dist-2", 3),
    "dist1_without_query": ("dist-1*", 3), "dist2_without_query": ("dist-2*", 3),
    "bleu2": ("BLEU-2", 2), "bleu3": ("BLEU-3", 2), "perplexity": ("perplexity", 1), "length": ("length", 1),
    "precision": ("precision", 3), "recall": ("recall", 3), "f1": ("F1", 3), "accuracy": ("accuracy", 3),
    "embedding_average": ("Emb-avg", 3), "embedding_extrema": ("Emb-ex", 3), "entropy": ("entropy", 2),
    "relative": ("R_a", 2),
}  # fmt: skip
_INDENT = 2 * "\N{NO-BREAK SPACE}"


def tables(results: Results) -> Iterator[Table]:
    """A figure that no system has, such as the human score before any rating, gets no column."""
    for table in _full_tables(results):
        kept = [place for place in range(len(table.heads)) if any(row[place] for row in table.rows)]
        if kept:
            heads, *rows = ([row[place] for place in kept] for row in (table.heads, *table.rows))
            yield table._replace(heads=heads, rows=rows)


def print_tables(results: Results) -> None:
    screen = console()
    for table in tables(results):
        print_table(table._replace(caption=""))
        screen.print(plain(table.caption, "dim"), "", sep="\n")
    for remark in remarks(results):
        screen.print(plain(remark, "bold red"))


def remarks(results: Results) -> list[str]:
    warnings = [f"Warning for {n}: {text}" for n, row in results["systems"].items() for text in row.get("warnings", ())]
    return [f"The system {name} failed: {cause}" for name, cause in results["failed"].items()] + warnings


def _full_tables(results: Results) -> Iterator[Table]:
    systems, everyone = results["systems"], results["systems"] | {"human": results["human"]}
    judges = _judges(results)
    heads = {key: Path(name).name for key, name in judges.items()} if len(judges) > 1 else {}
    quality = ("human_score", *judges, "dist1", "dist2")
    caption = f"± is half of a 95% interval. {coverage(results)} {' '.join(_about_judges(results))} "
    caption += f"Test pairs left out: {copies}. " if (copies := copies_left_out(results["corpus"])) else ""
    caption += "" if results["ratings"] else "No person has rated these responses; the rate command adds their scores."
    yield _figures(f"Table 1. Responses to {results['queries']:,} test queries", everyone, quality, caption, heads)
    figures = ("dist1_without_query", "dist2_without_query", "bleu2", "perplexity")
    caption = "* With the query's words removed. Perplexity is of the human responses, a word."
    yield _figures("Table 1, continued", everyone, figures, caption)
    yield _costs(systems)
    if results["skeletons"]:
        caption = "Against the proxy skeletons of held-out quadruples. The rule keeps every word but the stop words."
        yield _figures("Table 2. Skeletons", results["skeletons"], ("precision", "recall", "f1", "accuracy"), caption)
    if results["several_pairs"]:
        rows = {name: row for name, row in systems.items() if name == "cas"} | results["several_pairs"]
        caption = (
            "cas uses one pair. Of a response from each pair, cas-single gives the likeliest, and cas-critic the "
            "choice of the critic that it trained against. cas-multiple joins the skeletons."
        )
        yield _figures("Table 4. Several retrieved pairs", rows, quality, caption, heads)
    if any(name in RGRW_RIVALS or name.startswith("rgrw") for name in systems):
        yield from _rgrw_tables(results)
    if results["ratings"]:
        yield _sign_tests(results["ratings"])
    if results["claims"]:
        yield _claims(results)


def _rgrw_tables(results: Results) -> Iterator[Table]:
    systems = results["systems"]
    variants = {name: row for name, row in systems.items() if name.startswith("rgrw-")}
    main = {name: row for name, row in systems.items() if name not in variants}
    figures: Sequence[str] = ("embedding_average", "embedding_extrema", "bleu2", "bleu3")
    caption = f"The embedding metrics use {results['word_vectors']}."
    yield _figures("RGRW, Table 4. Against the reference", main, figures, caption)
    caption = (
        f"R_a is the mean of the seven metrics, each over its mean for {', '.join(results['relative_to'])}. "
        "The paper prints dist-n in percent. Entropy is in bits a word."
    )
    rows = main | {"human": results["human"]}
    yield _figures("RGRW, Table 4, continued", rows, ("dist1", "dist2", "entropy", "relative"), caption)
    if variants:
        rows = {name: row for name, row in main.items() if name == "rgrw"} | variants
        caption = "no-eda has only the response weight's attention, and no-rw only the plain one."
        if {"rgrw-low", "rgrw-high"} & variants.keys():
            caption += " low and high also train the first and the last third of GPT-2's blocks."
        figures = ("bleu2", "dist2", "entropy", "relative", "perplexity")
        yield _figures("RGRW, Table 5. Variants", rows, figures, caption)


def coverage(results: Results) -> str:
    """What the intervals allow for."""
    counts = {row["seeds"] for row in results["systems"].values() if row.get("seeds")}
    if max(counts, default=1) == 1:
        return "The intervals cover the choice of queries, and not the training seed."
    some = ", for the systems that have several" if 1 in counts else ""
    return f"The intervals cover the choice of queries and the spread between training seeds{some}."


def kinships(results: Results) -> list[str]:
    """A sentence for each judge that is related to the critic of `cas`."""
    judges = results["judges"].values()
    return [f"The judge {j['name']} {j['kinship']}, which favours cas." for j in judges if j["kinship"]]


def _about_judges(results: Results) -> Iterator[str]:
    judges, count = _judges(results), results.get("judged_queries", results["queries"])
    names = " and ".join("its own critic (own)" if name == "own" else name for name in judges.values())
    some = f", on the first {count:,} queries" if count < results["queries"] else ""
    yield f"The comparison is judged by {names}{some}. A judge's figure is a model's opinion:"
    yield "its probability that the response, and not a random human one, is the real one."
    yield from kinships(results)
    for key, name in judges.items():
        human = results["human"]["intervals"][key][1]
        if above := [system for system, row in results["systems"].items() if row["intervals"][key][0] > human]:
            who = f"The judge {name}" if len(judges) > 1 else "The judge"
            yield f"{who} rates {', '.join(above)} above the human responses, so read it as fit to the query."


def _judges(results: Results) -> dict[str, str]:
    """The name of each, under the key of its figure."""
    return {key: judge["name"] for key, judge in results["judges"].items()}


def _figures(title: str, rows: Rows, figures: Sequence[str], caption: str, heads: Mapping[str, str] = {}) -> Table:
    cells = [[name, *(_cell(row, figure) for figure in figures)] for name, row in rows.items()]
    return Table(title, ["", *(heads.get(figure) or _COLUMNS[figure][0] for figure in figures)], cells, caption)


def _cell(row: Mapping[str, Any], figure: str) -> str:
    if row.get(figure) is None:
        return ""
    (low, high), digits = row["intervals"][figure], _COLUMNS.get(figure, _COLUMNS["critic"])[1]
    return f"{row[figure]:.{digits}f}\N{NO-BREAK SPACE}±{(high - low) / 2:.{digits}f}"


def _costs(systems: Rows) -> Table:
    def number(value: float | None, scale: int = 1) -> str:
        return "" if value is None else f"{value * scale:,.0f}"

    counts = ("seeds", "pairs", "updates", "reinforcement_updates", "helper_updates")
    rows = [
        [name, *(number(row.get(key)) for key in counts), number(row["seconds_a_reply"], 1000), _cell(row, "length")]
        for name, row in systems.items()
    ]
    notes = [note for row in systems.values() for note in row.get("notes", ())]
    caption = (
        "Pairs and updates are those of the network that writes the response, in one seed; a pair counts each time "
        "that it is seen. Its helpers are maskers, critics and the like. "
        "The time is the median for one query alone, retrieval included."
    )
    heads = ["", "seeds", "pairs", "updates", "of them RL", "of helpers", "ms a reply", "length"]
    return Table("Budgets", heads, rows, " ".join([caption, *dict.fromkeys(notes)]))


def _sign_tests(ratings: Mapping[str, Any]) -> Table:
    tests = [test for test in ratings["sign_tests"] if "human" not in (test["first"], test["second"])]
    tests = [test for test in tests if test["first"] == tests[0]["first"]] or ratings["sign_tests"]
    cells = ("{first} against {second}", "{wins}", "{losses}", "{ties}", "{p:.2g}")
    rows = [[cell.format(**test) for cell in cells] for test in tests]
    alpha, counts = ratings["agreement"], sorted(set(ratings["queries"].values()))
    agreement = "needs two raters, and scores that vary" if alpha is None else f"is {alpha:.2f} (Krippendorff's alpha)"
    rated = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    caption = (
        f"Raters: {len(ratings['raters'])}. Rated queries: {rated}. Their agreement {agreement}. "
        "results.json has the test of every two systems."
    )
    return Table("Sign tests of the best rated system", ["", "wins", "losses", "ties", "p"], rows, caption)


def claim_text(claim: Mapping[str, Any]) -> str:
    notes = [f"without {', '.join(claim['missing'])}"] if claim["missing"] else []
    if seeds := claim.get("seeds"):
        notes.append("one seed" if seeds == 1 else f"{seeds} seeds")
    return claim["claim"] + (f" ({'; '.join(notes)})" if notes else "")


def _claims(results: Results) -> Table:
    def evidence(outcome: Mapping[str, Any]) -> Iterator[list[str]]:
        for label, lead in outcome["evidence"].items():
            low, high = lead["interval"]
            yield [f"{_INDENT}{label}", f"{lead['difference']:+.3f} ({low:+.3f} to {high:+.3f})"]

    rows, judges = [], _judges(results)
    main = Path(judges["critic"]).name if len(judges) > 1 else "the critic"
    for claim in results["claims"]:
        stand_in = f"; by {main}, {claim['by_critic']}" if "by_critic" in claim else ""
        rows += [[claim_text(claim), claim["verdict"] + stand_in], *evidence(claim)]
        for key, other in claim.get("other_judges", {}).items():
            rows += [[f"{_INDENT}By {Path(judges[key]).name}", other["verdict"]], *evidence(other)]
    caption = (
        "A claim held if every paired difference's 95% interval is above zero, and did not if one is below. A claim "
        f"that rests on people's ratings is untested until there are some. {coverage(results)}"
    )
    return Table("The papers' claims", ["", "result"], rows, caption)
