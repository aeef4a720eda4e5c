"""`Negotiation-v0` as a PettingZoo environment. Each player gets its own points."""

from functools import partial

from dialogym.envs.two_players import TextPlayersEnv, two_player_env

env, raw_env = partial(two_player_env, "Negotiation-v0"), partial(TextPlayersEnv, "Negotiation-v0")
