from dialogym.reports.terminal import episode_table  # noqa: F401
