"""`python -m benchmarks calls` has a case for all that users call. Nothing is timed here."""

import re

import jaxgd
from benchmarks.calls import CASES

# Users get these from a call, catch them or inherit from them, and do not call them.
NOT_CALLED = {
    *("ConvergenceWarning", "History", "Interrupted", "Multistart", "Report", "Result", "Status"),
    *("Study", "Uncertainty", "families.Family", "stop.Snapshot"),
    *("penalties.Custom", "penalties.ElasticNet", "penalties.GroupL1"),
    *("boosting.Bands", "boosting.BoostedModel", "boosting.Criterion", "boosting.Stability"),
    *("boosting.CrossValidation", "glm.CrossValidation", "glm.GLM", "glm.Path"),
    *("glm.CollinearityWarning", "glm.SeparationWarning"),
}
WORDS = [set(re.findall(r"[\w.]+", case.name)) for case in CASES]


def timed_with(call):
    return set().union(*(words for words in WORDS if call in words))


def test_every_public_call_has_a_case():
    public = set(jaxgd.__all__)
    for module in set(dir(jaxgd)) - public:
        public |= {f"{module}.{name}" for name in getattr(jaxgd, module).__all__}
    assert public - set().union(*WORDS) == NOT_CALLED


def test_every_family_has_a_case_in_each_model_that_fits_it():
    names = set(jaxgd.families.__all__) - {"Family"}
    families = {f"families.{name}": getattr(jaxgd.families, name) for name in names}
    in_glms = {name for name, x in families.items() if x.suits_glm and not x.is_kinked}
    assert set(families) <= timed_with("boosting.fit")
    assert in_glms <= timed_with("glm.fit")


def test_no_two_cases_share_a_name():
    assert len({case.name for case in CASES}) == len(CASES)
