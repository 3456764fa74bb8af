"""A user's typed Python function as a tool."""

import inspect
import json
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, ValidationError, create_model

from deepcontrol_core.errors import UserError
from deepcontrol_core.extensions import call_with_deadline
from deepcontrol_core.protocol import Action

if TYPE_CHECKING:
    from actors.view import EvidenceView, Observation


class FunctionTool:
    """The function's name, docstring and annotations make the schema. It may be async."""

    def __init__(self, function: Callable[..., Any], deadline: float) -> None:
        self.function, self.deadline = function, deadline
        self.name = function.__name__
        self.description = inspect.getdoc(function) or ""
        try:
            hints = get_type_hints(function, include_extras=True)
            fields: dict[str, Any] = {
                name: (hints[name], ... if parameter.default is parameter.empty else parameter.default)
                for name, parameter in inspect.signature(function).parameters.items()
            }
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.parameters = self._arguments.model_json_schema()
        except (KeyError, NameError, ValueError, PydanticUserError) as error:
            raise UserError(
                f"protocol.tools: give each parameter of {self.name} a type that JSON can hold ({error})."
            ) from None
        if not self.description:
            raise UserError(f"protocol.tools: give {self.name} a docstring, which tells the agent its use.")
        for schema in (self.parameters, *self.parameters["properties"].values()):
            schema.pop("title", None)

    def action(self, arguments: dict[str, Any]) -> Action:
        try:
            return Action("tool", self.name, arguments=dict(self._arguments.model_validate(arguments)))
        except ValidationError as invalid:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in invalid.errors()[:3])
            return Action("malformed", f"The arguments of {self.name} are wrong. {'; '.join(problems)}.")

    async def call(self, action: Action, view: EvidenceView, budget: int) -> Observation:
        return await observed(
            self.name, lambda: self.function(**action.arguments), self.deadline, view, budget
        )


async def observed(
    name: str, call: Callable[[], Any], deadline: float, view: EvidenceView, budget: int
) -> Observation:
    """Returns a call's result, or else what went wrong with it, as the agent is to see it."""
    try:
        result = await call_with_deadline(call, deadline)
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return view.fit(text, budget)
    except TimeoutError:
        problem = f"{name} gave no result in {deadline:g} seconds."
    except Exception as error:
        problem = f"{name} failed. {type(error).__name__}: {error}"
    return replace(view.fit(problem, budget), failed=True)
