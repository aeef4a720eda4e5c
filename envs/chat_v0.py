"""`Chat-v0` as a PettingZoo environment. Both players get the agent's rewards."""

from functools import partial

from dialogym.envs.two_players import TextPlayersEnv, two_player_env

env, raw_env = partial(two_player_env, "Chat-v0"), partial(TextPlayersEnv, "Chat-v0")
