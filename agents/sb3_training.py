from dialogym.jobs.sb3 import Sb3Trainer  # noqa: F401
