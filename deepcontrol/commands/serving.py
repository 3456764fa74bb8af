"""What `serve` and `serve-retrieval` share."""

import json
import signal

from deepcontrol.cluster import connection
from deepcontrol.console import say
from deepcontrol_core.errors import UserError


def check_address(host: str, port: int, token_variable: str) -> None:
    """Refuses what it can before Ray's slow start."""
    from retrieval_service.server.http_api import listen, token_for

    token_for(host, token_variable)
    if connection.is_private():  # on a cluster, a name that is taken is the likelier cause, and is told first
        listen(host, port).close()


def announce(url: str, name: str, command: str, as_json: bool, hint: str) -> None:
    """Prints the address. A private cluster ends with this process, which then waits for Ctrl-C."""
    print(json.dumps({"url": url, "name": name}) if as_json else url, flush=True)
    ending = "Ctrl-C" if connection.is_private() else f"`deepcontrol {command} --stop --name {name}`"
    say(f"Ready. {hint} {ending} stops it.")
    while connection.is_private():
        signal.pause()


def stop_application(name: str) -> None:
    if connection.is_private():
        raise UserError("--stop needs RAY_ADDRESS. Without it, the service ends with its command.")
    with connection.connect():
        from retrieval_service.server.deployment import remove

        if not remove(name):
            raise UserError(f"The cluster runs no {name!r}. Give the service's --name.")
    say(f"Stopped {name}.")
