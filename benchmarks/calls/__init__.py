"""A case for every public call, family and learner. `python -m benchmarks calls` times them."""

from benchmarks.calls import boosting, files, glm, minimize, plots, studies, train

CASES = [
    case
    for module in (minimize, train, studies, files, glm, boosting, plots)
    for case in module.CASES
]
