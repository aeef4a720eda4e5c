"""Stable-Baselines3 parts: a features extractor for token ids, and policies that start from pretrained agents."""

from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from dialogym.agents.estimators import mask_terms
from dialogym.agents.pretrained import pretrained_agent, task_of, trainable_copy
from dialogym.corpus.text import END, PAD
from dialogym.errors import DialogymError, import_extra
from dialogym.models.cascade import Generator, Masker
from dialogym.models.network import Network
from dialogym.models.tokens import trim

if not TYPE_CHECKING:
    import_extra("stable_baselines3", "sb3")
from stable_baselines3.common.distributions import BernoulliDistribution, CategoricalDistribution, Distribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

Observations = dict[str, Tensor]
Algorithm = TypeVar("Algorithm", bound=OnPolicyAlgorithm)


class TokenFeatures(BaseFeaturesExtractor):
    """Embeds the ids, which Stable-Baselines3 would read as quantities.

    It gives the mean vector of each text. Where there is a `position`, it adds a vector for that and one
    for the word at hand: the next to be masked, or the last that was written.
    """

    def __init__(self, observation_space: spaces.Dict, embedding_size: int = 32) -> None:
        boxes: dict[str, Any] = observation_space.spaces
        self._texts = [name for name in boxes if name != "position"]
        super().__init__(observation_space, embedding_size * (len(self._texts) + 2 * ("position" in boxes)))
        self.words = nn.Embedding(int(boxes["query"].high.max()) + 1, embedding_size, padding_idx=PAD)
        self.positions = nn.Embedding(boxes["query"].shape[0] + 1, embedding_size)

    def forward(self, observations: Observations) -> Tensor:
        ids = {name: values.long() for name, values in observations.items()}
        features = [nn.functional.embedding_bag(ids[name], self.words.weight, padding_idx=PAD) for name in self._texts]
        if "position" in ids:
            text, padding = (ids["response"], (1, 0)) if "response" in ids else (ids["retrieved_response"], (0, 1))
            at_hand = nn.functional.pad(text, padding).gather(1, ids["position"])
            features += [self.positions(ids["position"][:, 0]), self.words(at_hand[:, 0])]
        return torch.cat(features, -1)


class _PretrainedPolicy(MultiInputActorCriticPolicy):
    """The actor is a Dialogym network, and the value function reads `TokenFeatures`.

    It reports minus its KL from the pretrained network as its entropy, so `ent_coef` is the anchor's weight.
    """

    network_type: ClassVar[type[Network]]

    def __init__(
        self, *arguments: Any, sizes: dict[str, Any] | None = None, temperature: float = 1.0, **keywords: Any
    ) -> None:
        """Its weights are random until `from_pretrained` or a saved model fills them in."""
        if sizes is None:
            raise DialogymError("Make this policy by dialogym.agents.sb3_policies.from_pretrained(PPO, env).")
        defaults: dict[str, Any] = {
            "features_extractor_class": TokenFeatures,
            "net_arch": {"pi": [], "vf": [64]},
            "ortho_init": False,
        }
        super().__init__(*arguments, **(defaults | keywords))
        del self.action_net
        self.temperature = temperature
        self.network = trainable_copy(self.network_type(**sizes))
        self.anchor = trainable_copy(self.network).requires_grad_(False)
        self.figures: dict[str, Tensor] = {}
        """The KL and the entropy of an action, in the last minibatch."""
        learning = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.optimizer = self.optimizer_class(learning, **{"lr": self.optimizer.defaults["lr"]} | self.optimizer_kwargs)

    def _distribution(self, network: Any, ids: Observations) -> Any:
        raise NotImplementedError

    def get_distribution(self, obs: Any) -> Distribution:
        return self._distribution(self.network, {name: values.long() for name, values in obs.items()})

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ids = {name: values.long() for name, values in obs.items()}
        policy, anchor = self._distribution(self.network, ids), self._distribution(self.anchor, ids)
        ours, theirs = policy.distribution, anchor.distribution
        if isinstance(policy, BernoulliDistribution):
            kl = mask_terms(ours.logits, theirs.logits, actions > 0, ids["retrieved_response"] != PAD).kl
        else:  # torch's own KL is infinite once one of the anchor's probabilities underflows
            kl = (ours.probs * (ours.logits - theirs.logits)).sum(-1)
        with torch.no_grad():
            self.figures = {"kl": kl.mean(), "entropy": policy.entropy().mean()}
        return self.predict_values(obs), policy.log_prob(actions), -kl

    def set_training_mode(self, mode: bool) -> None:
        """The networks keep their mode: with dropout, an action's probability would change between passes."""
        self.training = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"sizes": self.network.sizes, "temperature": self.temperature}


class MaskerPolicy(_PretrainedPolicy):
    """For `SkeletonMask-v0` and `SkeletonMaskOneShot-v0`."""

    network_type = Masker

    def _distribution(self, network: Masker, ids: Observations) -> Distribution:
        texts, rows = _distinct(ids["query"], ids["retrieved_query"], ids["retrieved_response"])
        logits = network(*texts)[rows]
        if "position" not in ids:
            # Where there is no word the action is certain, and so adds no noise to the gradient.
            logits = logits.masked_fill(ids["retrieved_response"] == PAD, -30.0)
            return BernoulliDistribution(logits.shape[1]).proba_distribution(logits)
        keep = nn.functional.pad(logits, (0, 1)).gather(1, ids["position"])
        return CategoricalDistribution(2).proba_distribution(nn.functional.pad(keep, (1, 0)))


class GeneratorPolicy(_PretrainedPolicy):
    """For `Response-v0`."""

    network_type = Generator

    def _distribution(self, network: Generator, ids: Observations) -> Distribution:
        (query, skeleton), rows = _distinct(ids["query"], ids["skeleton"])
        inputs = nn.functional.pad(trim(ids["response"]), (1, 0), value=END)
        position = ids["position"][:, 0]
        mixed = network.read_at(network.start(query, skeleton).select(rows), inputs, position)
        logits = network.policy_logits(mixed, position == 0, self.temperature)
        return CategoricalDistribution(logits.shape[1]).proba_distribution(logits)


def from_pretrained(algorithm: type[Algorithm], env: Any, **arguments: Any) -> Algorithm:
    """PPO or A2C on a Dialogym environment or `VecEnv`, starting from the pretrained agent of that environment's run.

    The saved model loads without the run. `arguments` go to the algorithm.
    """
    if not (isinstance(algorithm, type) and issubclass(algorithm, OnPolicyAlgorithm)):
        raise DialogymError(
            f"from_pretrained takes the class PPO or A2C, and not {getattr(algorithm, '__name__', algorithm)!r}. The "
            "pretrained agents give each action's probability, which only an on-policy algorithm can start from."
        )
    task, pretrained = task_of(env), pretrained_agent(env)
    policy = GeneratorPolicy if isinstance(pretrained, Generator) else MaskerPolicy
    own = {"sizes": pretrained.sizes, "temperature": task.resources.settings.temperature}
    # The one reward comes at the end, so any discount would favour short replies.
    defaults: dict[str, Any] = {"gamma": 1.0, "gae_lambda": 1.0, "device": task.resources.device}
    arguments["policy_kwargs"] = own | arguments.get("policy_kwargs", {})
    model = algorithm(policy, env, **defaults | arguments)
    for name in ("network", "anchor"):
        model.policy.get_submodule(name).load_state_dict(pretrained.state_dict())
    return model


def _distinct(*texts: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """The distinct rows, and each row's place among them. The steps of one episode are then encoded once."""
    rows, places = torch.stack(texts, 1).unique(dim=0, return_inverse=True)
    return rows.unbind(1), places
