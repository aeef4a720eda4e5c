"""What a comparison shows: the tables of the papers as plain text cells, and `report.html`, which adds their plots."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from dialogym.files import read_json, write_json, write_text
from dialogym.reports.pages import render
from dialogym.reports.plots import png, word_curves
from dialogym.reports.summary import Table, copies_left_out
from dialogym.reports.tables import print_table
from dialogym.reports.terminal import console, one_line, plain
from dialogym.systems.figures import results_of
from dialogym.systems.records import ComparisonFolder, SystemRecord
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
_EXAMPLES = 12
_COLOURS = [colormaps["tab20"](number) for number in (*range(0, 20, 2), *range(1, 20, 2))]
_GREEN, _RED, _GREY = "#1a7f37", "#cf222e", "#57606a"
_OUTCOMES = {"held": ("Holds", _GREEN), "did not hold": ("Does not hold", _RED), "unclear": ("Unclear", _GREY)}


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
            "cas decodes as a run does. Of a response from each pair, cas-single gives the likeliest, and cas-critic "
            "the choice of its own critic. cas-multiple joins the skeletons."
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


class Plot(NamedTuple):
    title: str
    png: bytes
    caption: str


class ClaimGroup(NamedTuple):
    outcome: str
    colour: str
    claims: list[Mapping[str, Any]]

    @property
    def texts(self) -> list[str]:
        return [*map(claim_text, self.claims)]


def write_report(folder: ComparisonFolder, failed: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Write `results.json` and the page. `failed` has the cause for each system that failed; by default, as before."""
    records, path = [record for record in folder.records() if record.instruments], folder.path / "results.json"
    results = results_of(folder, records) | {"failed": read_json(path)["failed"] if failed is None else failed}
    write_json(path, results)
    examples = [
        {**query, "replies": {record.name: record.replies[row] for record in records}}
        for row, query in enumerate(folder.queries()[:_EXAMPLES])
    ]
    plots = [*_similarity_plots(results), *_attention_plots(records)]
    parts: dict[str, Any] = {"tables": tables(results), "plots": plots, "remarks": remarks(results)}
    parts |= {"findings": grouped_claims(results), "opening": _opening_plot(results), "kinships": kinships(results)}
    page = render("templates/comparison.html", results=results, examples=examples, **parts)
    write_text(folder.path / "report.html", page)
    return results


def grouped_claims(results: Results) -> list[ClaimGroup]:
    """The claims by their outcome. Those that await people's ratings stand apart, by what the judges say."""
    disputed = [claim for claim in results["claims"] if _is_disputed(claim)]
    agreed = [claim for claim in results["claims"] if not _is_disputed(claim)]
    judges = "every judge" if len(results["judges"]) > 1 else "the critic"
    found = [
        ClaimGroup(outcome + note, colour, [claim for claim in agreed if claim.get(key) == verdict])
        for key, note in (("verdict", ""), ("by_critic", f" by {judges}; untested by people"))
        for verdict, (outcome, colour) in _OUTCOMES.items()
    ]
    found.append(ClaimGroup("The judges differ; untested by people", _GREY, disputed))
    return [group for group in found if group.claims]


def _is_disputed(claim: Mapping[str, Any]) -> bool:
    return any(other["verdict"] != claim["by_critic"] for other in claim.get("other_judges", {}).values())


def _opening_plot(results: Results) -> Plot:
    """The evidence for the claims, or the systems' standing if there is no claim to test."""
    if results["claims"]:
        caption = (
            "Each line is a paired difference with its 95% interval, on a scale of its own. A claim holds if all its "
            "lines lie to the right of zero, and does not if one lies to the left. " + coverage(results)
        )
        if len(results["judges"]) > 1:
            main = results["judges"]["critic"]["name"]
            caption += f" The judge here is {main}, and the table of claims has the rest."
        return Plot("The evidence for each claim", png(_evidence(grouped_claims(results))), caption)
    caption = "The critic's probability that the response is the real one, with its 95% interval."
    return Plot("The systems' standing", png(_standing(results["systems"] | {"human": results["human"]})), caption)


def _evidence(found: Sequence[ClaimGroup]) -> Figure:
    claims = [(claim, group.colour) for group in found for claim in group.claims]
    figure = Figure(figsize=(8.5, 0.3 + 0.23 * sum(1 + len(claim["evidence"]) for claim, _ in claims)))
    axes, row = figure.add_axes((0.44, 0, 0.32, 1)), 0
    beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": 9}
    for claim, colour in claims:
        axes.text(-1.36, row, claim["claim"], color=colour, weight="bold", **beside)
        for label, lead in claim["evidence"].items():
            row, (low, high) = row + 1, lead["interval"]
            own, scale = _GREEN if low > 0 else _RED if high < 0 else _GREY, max(abs(low), abs(high)) or 1
            axes.plot([low / scale, high / scale], [row, row], color=own, lw=2)
            axes.plot(lead["difference"] / scale, row, "o", color=own, ms=5)
            axes.text(-1.3, row, label, **beside)
            axes.text(1.04, row, f"{lead['difference']:+.3f} ± {(high - low) / 2:.3f}", **beside)
        row += 1
    axes.vlines(0, 0.5, row - 0.5, color="black", lw=0.8)
    axes.text(0.5, row, "0", ha="center", **beside)
    axes.set(xlim=(-1.05, 1.05), ylim=(row + 0.6, -0.6))
    axes.set_axis_off()
    return figure


def _standing(systems: Mapping[str, Mapping[str, Any]]) -> Figure:
    figure = Figure(figsize=(8.5, 0.7 + 0.28 * len(systems)), layout="constrained")
    axes, names = figure.subplots(), sorted(systems, key=lambda name: systems[name]["critic"])
    for row, name in enumerate(names):
        axes.plot(systems[name]["intervals"]["critic"], [row, row], color="C0", lw=2)
        axes.plot(systems[name]["critic"], row, "o", color="C0", ms=5)
    axes.set_yticks(range(len(names)), [one_line(name)[:40] for name in names], parse_math=False)
    axes.set(xlabel="critic's score", ylim=(-0.6, len(names) - 0.4))
    axes.grid(alpha=0.3, axis="x")
    return figure


def _similarity_plots(results: Results) -> Iterator[Plot]:
    names, bins = list(results["systems"]), results["by_similarity"]
    if not (names and bins):
        return
    similarity = "Similarity is the Jaccard index of the query and the retrieved query. Bars are 95% intervals."
    if results["ratings"]:
        picture = _against_similarity(bins, names, "human_score", "human score")
        yield Plot("Figure 3. People's ratings against query similarity", picture, similarity)
    picture = _against_similarity(bins, names, "critic", "critic's score")
    yield Plot("Figure 3. The critic's score against query similarity", picture, similarity)
    picture = _against_similarity(bins, names, "edit_distance", "edit distance, in words", ("ir", "ir-rerank"))
    caption = "A system that reads no retrieved response, such as seq2seq, shows the distance that chance gives."
    yield Plot("Figure 4. Change from the retrieved response against query similarity", picture, caption)


def _against_similarity(
    bins: list[dict[str, Any]], names: list[str], measure: str, label: str, left_out: tuple[str, ...] = ()
) -> bytes:
    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes, labels = figure.subplots(), []
    lines: list[Any] = []
    for number, name in enumerate([*names, "human"]):
        rows = [(place, part["systems"][name]) for place, part in enumerate(bins) if measure in part["systems"][name]]
        if name in left_out or not rows:
            continue
        places = np.array([place for place, _ in rows]) + 0.3 * (number / len(names) - 0.5)
        means = np.array([row[measure] for _, row in rows])
        margins = abs(np.array([row["intervals"][measure] for _, row in rows]).T - means)
        colour, style = ("black", ":") if name == "human" else (_COLOURS[number % len(_COLOURS)], "-")
        lines.append(axes.errorbar(places, means, margins, color=colour, ls=style, marker="o", ms=4, elinewidth=0.6))
        labels.append(f" {one_line(name)[:40]}")  # the space keeps a label that starts with an underscore
    ticks = ["{:.1f}–{:.1f}\n{} queries".format(*part["similarity"], part["queries"]) for part in bins]
    axes.set_xticks(range(len(bins)), ticks)
    axes.set(xlabel="query similarity", ylabel=label)
    axes.grid(alpha=0.3, axis="y")
    for text in figure.legend(lines, labels, loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    return png(figure)


def _attention_plots(records: Sequence[SystemRecord]) -> Iterator[Plot]:
    named = {record.name: record for record in records}
    said = {"Human": "human", "Without the response weight": "rgrw-no-rw", "With it": "rgrw"}
    for row, attentions in enumerate(named["rgrw"].findings["attentions"] if "rgrw" in named else ()):
        caption = " ".join(f"{label}: “{named[name].responses[row]}”" for label, name in said.items() if name in named)
        curves = word_curves(attentions["words"], {key: values for key, values in attentions.items() if key != "words"})
        yield Plot(f"RGRW, Table 6. Attention on query {row + 1}", png(curves), caption)
