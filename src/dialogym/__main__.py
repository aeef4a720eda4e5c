"""`dialogym NAME`, which is `python experiments/NAME.py` once the package is installed."""

import sys
from importlib import import_module

import dialogym

_GROUPS = {
    "Train agents": ("cascade", "learn", "sb3", "sweep"),
    "Before training": ("data", "audit", "score"),
    "After training": ("show", "verdict", "assess", "chat"),
    "Put any agent to a task": ("rank", "serve"),
    "Train a judge of replies": ("critic", "keywords"),
    "Compare the papers' systems": ("compare", "rate"),
    "Work on Dialogym": ("benchmark", "starter"),
}


def main() -> None:
    names = [name for group in _GROUPS.values() for name in group]
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in names:
        import_module(f"dialogym.experiments.{name}").main(sys.argv[2:])
    elif name == "--version":
        print(dialogym.__version__)
    elif name in ("-h", "--help"):
        print("usage: dialogym COMMAND [options]\n\nStart with: dialogym cascade --reward critic")
        for job, group in _GROUPS.items():
            about = (
                f"  {n:<10} {str(import_module(f'dialogym.experiments.{n}').__doc__).splitlines()[0]}" for n in group
            )
            print(f"\n{job}:", *about, sep="\n")
        print("\n`dialogym COMMAND --help` has an example and the usual options, and `--help-all` has the rest.")
    else:
        print(f"Error: There is no command called {name!r}. Choose from {', '.join(names)}.", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
