"""Offer a text environment by OpenEnv's protocol, to any trainer that speaks it.

Each WebSocket at /ws is one session. There is no password, so it listens only on this machine unless told otherwise.

Example: dialogym serve --env Booking-v0"""

from collections.abc import Sequence

from dialogym.envs.settings import EnvironmentGroup, ServeGroup, ServeSettings
from dialogym.errors import DialogymError, import_extra
from dialogym.experiments._command import Parser, command
from dialogym.settings import CommonSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("serve", __doc__, "env user partner host port max_sessions max_message_bytes")
    parser.add_config()
    parser.add_settings(EnvironmentGroup, ServeGroup)
    parser.add_settings(CommonSettings, only=("device",))
    settings = ServeSettings.resolve(parser.options(argv))
    if not settings.env:
        raise DialogymError("Name the environment to serve, as in --env Booking-v0.")
    import_extra("openenv.core", "openenv")

    from dialogym.envs.served import serve

    serve(settings)


if __name__ == "__main__":
    main()
