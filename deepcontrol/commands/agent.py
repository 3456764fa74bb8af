"""`ask` and `serve`."""

import json
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from deepcontrol.cluster import connection
from deepcontrol.commands.data import AsJson
from deepcontrol.commands.serving import announce, check_address, stop_application
from deepcontrol.commands.train import Overrides
from deepcontrol.console import printable, say
from deepcontrol_core.errors import UserError

app = typer.Typer()

MODEL = Argument(metavar="MODEL_OR_RUN", help="A run, a model's folder, or a model on the hub.")
Model = Annotated[str, MODEL]
Config = Annotated[str | None, Option(help="Take the protocol and the retriever from this config.")]


@app.command()
def ask(
    model: Model, question: str, overrides: Overrides = None, config: Config = None, as_json: AsJson = False
) -> None:
    """Answer a question, showing the steps and the passages."""
    if overrides and "=" not in overrides[0]:
        raise UserError(f"{overrides[0]!r} is no key=value setting. Put the whole question in quotes.")
    from deepcontrol.api import load_agent
    from deepcontrol.runs.trajectories import turn_text

    with closing(load_agent(model, overrides or (), config)) as agent:
        answer = agent.ask(question, lambda turn: say(turn_text(turn.text, turn.reply)))
    if as_json:
        print(json.dumps(asdict(answer)))
        return
    print(printable(f"\n{answer.described()}"))


@app.command()
def serve(
    model: Annotated[str | None, MODEL] = None,
    overrides: Overrides = None,
    config: Config = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8001,
    host: Annotated[str, Option(help="Any but loopback needs DEEPCONTROL_AGENT_TOKEN.")] = "127.0.0.1",
    name: Annotated[str, Option(help="Of the Serve application, and of the model that it lists.")] = "agent",
    stop: Annotated[bool, Option("--stop", help="Remove the agent from the cluster instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Serve the agent as an OpenAI-compatible chat endpoint: at RAY_ADDRESS to stay, else until Ctrl-C."""
    connection.prepare_environment()
    if stop:
        return stop_application(name)
    if model is None:
        raise UserError("Name the run or the model to serve.")
    from deepcontrol.agent.chat_api import TOKEN_VARIABLE
    from deepcontrol.agent.source import standalone_settings

    check_address(host, port, TOKEN_VARIABLE)
    settings = standalone_settings(model, overrides or (), config)
    with connection.connect():
        from deepcontrol.agent.app import deploy

        url = deploy(settings, name, host, port)
        announce(url, name, "serve", as_json, "That is the base URL for OpenAI clients.")
