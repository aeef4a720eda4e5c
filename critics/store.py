"""Opening a critic's folder, whichever kind of critic it holds."""

from pathlib import Path

from dialogym.critics.base import Critic
from dialogym.critics.choices import TasteCritic
from dialogym.critics.encoders import CrossCritic, FrozenCritic, TowersCritic
from dialogym.critics.language import LanguageCritic
from dialogym.critics.lstm import LstmCritic
from dialogym.critics.sense import SenseCritic
from dialogym.critics.strong import StrongCritic
from dialogym.critics.wary import WaryCritic
from dialogym.errors import DialogymError
from dialogym.files import format_of

_SMALL: list[type[Critic]] = [SenseCritic, WaryCritic, LstmCritic, TasteCritic]
_PRETRAINED: list[type[Critic]] = [FrozenCritic, TowersCritic, CrossCritic, StrongCritic, LanguageCritic]
_KINDS = {f"dialogym-{kind.kind}": kind for kind in _SMALL + _PRETRAINED}


def load_critic(folder: Path) -> Critic:
    """The critic in `folder`, on the CPU."""
    found = format_of(folder / "model.json")
    if found not in _KINDS:
        reason = f"its format is {found}" if found else "it has no model.json" if folder.is_dir() else "it is no folder"
        raise DialogymError(
            f"{folder} is not a Dialogym critic: {reason}. Give strong, lm, a run's folder, or a folder that the "
            "critic command made."
        )
    critic = _KINDS[found].load(folder)
    if isinstance(critic, TasteCritic) and critic.sizes["has_base"]:
        return critic.added_to(load_critic(folder / "base"))
    return critic
