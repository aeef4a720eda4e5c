from dialogym.systems.report import grouped_claims


def test_a_claim_that_only_the_critic_supports_is_not_said_to_hold():
    claims = [
        {"claim": "A", "verdict": "untested", "by_critic": "held", "missing": []},
        {"claim": "B", "verdict": "did not hold", "missing": []},
        {"claim": "C", "verdict": "held", "missing": ["jnt"]},
    ]
    assert [(found.outcome, found.texts) for found in grouped_claims({"claims": claims, "judges": ["one"]})] == [
        ("Holds", ["C (without jnt)"]),
        ("Does not hold", ["B"]),
        ("Holds by the critic; untested by people", ["A"]),
    ]


def test_a_claim_on_which_the_judges_differ_stands_apart():
    claims = [
        {"claim": name, "verdict": "untested", "by_critic": "held", "missing": [], "seeds": seeds}
        | {"other_judges": {"critic_2": {"verdict": second}}}
        for name, second, seeds in (("A", "held", 3), ("B", "unclear", 1))
    ]
    assert [(found.outcome, found.texts) for found in grouped_claims({"claims": claims, "judges": ["one", "two"]})] == [
        ("Holds by every judge; untested by people", ["A (3 seeds)"]),
        ("The judges differ; untested by people", ["B (one seed)"]),
    ]
