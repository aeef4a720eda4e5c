"""The papers' claims, each put to the systems that a comparison has."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dialogym.metrics.significance import Draws
from dialogym.reports.comparison.figures import RGRW_RIVALS, Figures

Leads = dict[str, Draws]
"""Paired differences that a claim says are all above zero."""

_GENERATIVE = ("seq2seq", "mmi", "editvec", "skp", "jnt")
_FEWEST_RATED = 20


def check_claims(figures: Figures) -> list[dict[str, Any]]:
    """`missing` has the systems that a claim is also about, and that the comparison lacks."""
    return [
        claim | {"missing": [name for name in claim.get("missing", ()) if name not in figures.of]}
        for claim in (*_skeleton_claims(figures), *_rgrw_claims(figures))
        if claim["evidence"]
    ]


def _skeleton_claims(figures: Figures) -> Iterator[dict[str, Any]]:
    def quality(*couples: tuple[str, str]) -> Callable[[str], Leads]:
        return lambda measure: {
            f"{first} − {second}": gain
            for first, second in couples
            if (gain := _gain(figures, measure, first, second)) is not None
        }

    def of_quality(claim: str, leads: Callable[[str], Leads]) -> dict[str, Any]:
        return _of_quality(claim, leads, [name for name in figures.per_query["human"] if name.startswith("critic_")])

    leading = quality(*(("cas", name) for name in _GENERATIVE))
    yield of_quality("CAS leads the generative systems", leading) | {"missing": _GENERATIVE}
    yield of_quality("Skeletons beat SKP", quality(("cas", "skp"), ("jnt", "skp"))) | {"missing": ("cas", "jnt")}
    f1 = {label: row["f1"] for label, row in figures.skeletons.items()}
    leads = {"cas − jnt": f1["cas"] - f1["jnt"]} if {"cas", "jnt"} <= f1.keys() else {}
    yield _measured("CAS's skeleton F1 beats JNT's", "F1", leads)
    yield of_quality("CAS gains most at low query similarity", lambda measure: _low_less_high(figures, measure))
    yield of_quality("Single beats Multiple", quality(("cas-single", "cas-multiple")))


def _rgrw_claims(figures: Figures) -> Iterator[dict[str, Any]]:
    def claim(text: str, metrics: tuple[str, ...], rivals: tuple[str, ...]) -> dict[str, Any]:
        """Against the best of the rivals in each metric."""
        present, leads = [name for name in rivals if name in figures.of and "rgrw" in figures.of], {}
        for metric in metrics if present else ():
            best = max((figures.of[name][metric].value, name) for name in present)[1]
            leads[f"{metric}, rgrw − {best}"] = figures.of["rgrw"][metric] - figures.of[best][metric]
        return _measured(text, "metrics", leads) | {"missing": rivals}

    yield claim("RGRW is the most diverse and informative", ("dist1", "dist2", "entropy"), RGRW_RIVALS)
    yield claim("RGRW leads in Emb-ex", ("embedding_extrema",), RGRW_RIVALS)
    yield claim("RGRW leads in R_a", ("relative",), RGRW_RIVALS)
    yield claim("The response weight adds diversity", ("dist2", "entropy"), ("rgrw-no-rw",))
    yield claim("Both attentions beat either alone", ("relative",), ("rgrw-no-eda", "rgrw-no-rw"))
    times = figures.milliseconds
    leads = (
        {"ms a reply, conkadi − rgrw": times["conkadi"] - times["rgrw"]} if {"conkadi", "rgrw"} <= times.keys() else {}
    )
    yield _measured("RGRW replies faster than ConKADI", "timing", leads)


def _gain(figures: Figures, measure: str, first: str, second: str, chosen: Any = True) -> Draws | None:
    """Over the `chosen` queries on which both systems have the measure."""
    ours, theirs = (figures.per_query.get(name, {}).get(measure) for name in (first, second))
    if ours is None or theirs is None:
        return None
    known = np.isfinite(ours - theirs)
    if not (known & chosen).any() or (measure == "human_score" and known.sum() < min(_FEWEST_RATED, len(ours))):
        return None
    return figures.within(first, measure, known & chosen) - figures.within(second, measure, known & chosen)


def _low_less_high(figures: Figures, measure: str) -> Leads:
    """The queries are halved at their median similarity."""
    is_low, leads = figures.similarity <= np.median(figures.similarity), {}
    for rival in ("ir-rerank", "editvec"):
        low, high = (_gain(figures, measure, "cas", rival, half) for half in (is_low, ~is_low))
        if low and high:
            leads[f"lead over {rival}, low half − high half"] = low - high
    return leads


def _of_quality(claim: str, leads: Callable[[str], Leads], other_judges: list[str]) -> dict[str, Any]:
    """The paper's evidence is people's ratings. Until those cover the claim, the critic's result only stands in."""
    by_critic, by_people = leads("critic"), leads("human_score")
    if by_people.keys() == by_critic.keys():
        return _measured(claim, "ratings", by_people)
    others = {"other_judges": {key: _outcome(leads(key)) for key in other_judges}} if other_judges else {}
    return _measured(claim, "critic", by_critic) | {"verdict": "untested", "by_critic": _verdict(by_critic)} | others


def _measured(claim: str, basis: str, leads: Leads) -> dict[str, Any]:
    """`seeds` is the fewest that a trained system in it has, or None if the claim does not depend on them."""
    seeds = min((count for lead in leads.values() for count in lead.seeds), default=None)
    return {"claim": claim, "basis": basis, "seeds": seeds} | _outcome(leads)


def _outcome(leads: Leads) -> dict[str, Any]:
    evidence = {label: {"difference": lead.value, "interval": lead.interval} for label, lead in leads.items()}
    return {"verdict": _verdict(leads), "evidence": evidence}


def _verdict(leads: Mapping[str, Draws]) -> str:
    if any(lead.interval[1] < 0 for lead in leads.values()):
        return "did not hold"
    return "held" if all(lead.interval[0] > 0 for lead in leads.values()) else "unclear"
