"""Pictures of runs, studies and models.

Each function draws on `ax=` or on a new figure, returns the axes or the animation, and never calls
`show`.
"""

__all__: list[str] = []
