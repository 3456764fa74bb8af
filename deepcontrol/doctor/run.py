"""All of the doctor's checks, in order."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from deepcontrol.cluster import connection
from deepcontrol.cluster.hosts import Host, inspect_host, survey
from deepcontrol.console import say
from deepcontrol.doctor.findings import Finding, failure
from deepcontrol_core.settings import Settings


def examine(settings: Settings, plans_memory: bool) -> tuple[list[Host], list[Finding]]:
    """Returns the machines and the findings. `settings.model` is read only if `plans_memory`."""
    with ExitStack() as stack:
        try:
            stack.enter_context(connection.connect())
            hosts = survey()
        except Exception as error:
            fix = "Check RAY_ADDRESS and `ray status`, or unset RAY_ADDRESS to check this machine alone."
            return [inspect_host("this machine", False)], [failure("Ray", error, fix)]
        findings: list[Finding] = []
        try:
            _check(settings, plans_memory, hosts, findings)
        except Exception as error:  # such as a library that cannot be imported
            findings.append(failure("installation", error, "Install DeepControl in a new environment."))
        return hosts, findings


def _check(settings: Settings, plans_memory: bool, hosts: list[Host], findings: list[Finding]) -> None:
    """Adds to `hosts` and `findings` as it goes, so that an error loses none of them."""
    from deepcontrol.doctor.resources import judge_host, judge_plan

    findings += [finding for host in hosts for finding in judge_host(host, hosts[0], settings)]
    if any(finding.status == "fail" for finding in findings):
        findings.append(Finding("training", "skip", "A machine has to be fixed first"))
        return
    from deepcontrol.doctor.trial import run_trial, tiny_settings

    with TemporaryDirectory(prefix="deepcontrol-doctor-") as folder:
        tiny = tiny_settings(settings, Path(folder, "model"))
        if plans_memory:
            planned = replace(settings, model=tiny.model) if settings.model == "tiny" else settings
            try:
                findings += judge_plan(planned)
            except Exception as error:
                fix = "Check the model's name, and that the layout fits the GPUs: see `deepcontrol check`."
                findings.append(failure("memory plan", error, fix))
        say("Training a tiny random model for two steps. Warnings about what it writes are expected.")
        findings += run_trial(tiny, Path(folder, "run"))
    known = {host.address for host in hosts}
    for host in survey():
        if host.address not in known:  # The autoscaler started it for the trial.
            hosts.append(host)
            findings += judge_host(host, hosts[0], settings)
