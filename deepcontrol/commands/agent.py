"""`ask` and `serve`."""

import json
import re
import signal
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from deepcontrol import cluster
from deepcontrol.commands.data import AsJson
from deepcontrol.commands.train import Overrides
from deepcontrol.console import say
from deepcontrol_core.errors import UserError

app = typer.Typer()

# A document's control characters must not reach the terminal.
CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
Model = Annotated[
    str, Argument(metavar="MODEL_OR_RUN", help="A run, a model's folder, or a model on the hub.")
]
Config = Annotated[str | None, Option(help="Take the protocol and the retriever from this config.")]


@app.command()
def ask(
    model: Model, question: str, overrides: Overrides = None, config: Config = None, as_json: AsJson = False
) -> None:
    """Answer a question, showing the steps and the passages."""
    from deepcontrol.api import load_agent
    from deepcontrol.trajectories import turn_text

    with closing(load_agent(model, overrides or (), config)) as agent:
        answer = agent.ask(question, lambda turn: say(CONTROLS.sub(" ", turn_text(turn.text, turn.reply))))
    if as_json:
        print(json.dumps(asdict(answer)))
        return
    lines = [f"\nAnswer: {answer.text}" if answer.text else f"\nNo answer ({answer.end.replace('_', ' ')})."]
    if answer.text and not any(citation.has_answer for citation in answer.citations):
        lines.append("Nothing that the agent read contains these words.")
    for number, citation in enumerate(answer.citations, 1):
        notes = [
            f"passage {citation.id}" if citation.id else "summary",
            *["has the answer"] * citation.has_answer,
        ]
        lines.append(f"[{number}] {citation.title} ({', '.join(notes)})\n    {citation.text}")
    print(CONTROLS.sub(" ", "\n".join(lines)))


@app.command()
def serve(
    model: Model,
    overrides: Overrides = None,
    config: Config = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8001,
    host: Annotated[str, Option(help="Any but loopback needs DEEPCONTROL_AGENT_TOKEN.")] = "127.0.0.1",
    name: Annotated[str, Option(help="Of the Serve application, and of the model that it lists.")] = "agent",
    stop: Annotated[bool, Option("--stop", help="Remove the agent from the cluster instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Serve the agent as an OpenAI-compatible chat endpoint: at RAY_ADDRESS to stay, else until Ctrl-C."""
    cluster.prepare_environment()
    from deepcontrol.agent.chat_api import TOKEN_VARIABLE
    from deepcontrol.agent.source import standalone_settings
    from retrieval_service.http_api import token_for

    if stop:
        if cluster.is_private():
            raise UserError("--stop needs RAY_ADDRESS. Without it, the agent ends with its command.")
        from retrieval_service.serving import remove

        with cluster.connect():
            say(f"Stopped {name}." if remove(name) else f"The cluster runs no {name}.")
        return
    token_for(host, TOKEN_VARIABLE)  # refused before the slow start
    settings = standalone_settings(model, overrides or (), config)
    with cluster.connect():
        from deepcontrol.agent.app import deploy

        url = deploy(settings, name, host, port)
        print(json.dumps({"url": url, "name": name}) if as_json else url, flush=True)
        say(
            "Ready. "
            + ("Ctrl-C stops it." if cluster.is_private() else "The same command with --stop ends it.")
        )
        while cluster.is_private():
            signal.pause()
