from dialogym.agents.cascade import Run  # noqa: F401
