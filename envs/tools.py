"""A scenario's tools: their schemas, and the way from an agent's call to a method."""

import inspect
import marshal
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from dialogym.corpus.tool_calls import FORM, UNREADABLE
from dialogym.corpus.transcripts import plain_value
from dialogym.errors import DialogymError, fit_to_show
from dialogym.policies.policy import awaited

Method = TypeVar("Method", bound=Callable[..., Any])
MALFORMED, RAISED = "malformed_calls", "tool_errors"
"""The two ways in which a call fails, by the names of the figures that count them."""
_LONGEST_ERROR = 300
_FIELD = "of_"
_EXACT = ConfigDict(extra="forbid", strict=True)


def tool(method: Method) -> Method:
    """Let the agent call this method of a `Scenario`. It is told the docstring, and the arguments with their types.

    A result that is no text is sent as JSON. If the method raises, the agent gets the error, and the episode goes on.
    """
    method.is_tool = True  # type: ignore[attr-defined]
    return method


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it would only repeat the name, for a model to read in every turn


class Toolbox:
    """The tools of one class."""

    def __init__(self, kind: type) -> None:
        names = dict.fromkeys(name for base in reversed(kind.__mro__) for name in vars(base))
        self.methods = {name: getattr(kind, name) for name in names if hasattr(getattr(kind, name, None), "is_tool")}
        self._arguments, schemas = {}, []
        for name, method in self.methods.items():
            try:
                if isinstance(inspect.getattr_static(kind, name), staticmethod | classmethod):
                    raise TypeError("it must be a plain method, which takes self.")
                self._arguments[name] = model = _arguments_of(method)
                parameters = model.model_json_schema(schema_generator=_Untitled)
            except (TypeError, NameError, RuntimeError) as error:
                raise DialogymError(f"{kind.__name__}.{name} cannot be a tool: {str(error).splitlines()[0]}") from error
            del parameters["title"]
            function = {"name": name, "description": inspect.getdoc(method), "parameters": parameters}
            schemas.append({"type": "function", "function": function})
        self._schemas = marshal.dumps(schemas)  # the quickest deep copy, and every step needs one

    def schemas(self) -> list[dict[str, Any]]:
        """In OpenAI's form. Each caller gets its own, which it may change."""
        return marshal.loads(self._schemas)

    def run(self, scenario: Any, function: Mapping[str, str]) -> tuple[str, str]:
        """The result of a call that `split_calls` has read, and how it failed, if it did."""
        name = function["name"]
        if name == UNREADABLE:
            return _error(f"write a call as {FORM}"), MALFORMED
        if name not in self.methods:
            return _error(f"there is no tool {name}. The tools are {', '.join(self.methods)}."), MALFORMED
        model = self._arguments[name]
        try:
            given = model.model_validate_json(function["arguments"])
        except Exception as error:  # a validator of the user's may raise anything
            faults = error.errors() if isinstance(error, ValidationError) else [{"loc": (), "msg": repr(error)}]
            told = (f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}." for each in faults[:3])
            return _error(" ".join(told)), MALFORMED
        try:
            arguments = {key.removeprefix(_FIELD): value for key, value in vars(given).items()}
            result = self.methods[name](scenario, **arguments)
            result = result if isinstance(result, str) else awaited(result)
            return result if isinstance(result, str) else to_json(result, fallback=plain_value).decode(), ""
        except (Exception, SystemExit) as error:
            return _error(f"{type(error).__name__}: {error}"), RAISED


toolbox_of: Callable[[type], Toolbox] = cache(Toolbox)


def _arguments_of(method: Callable[..., Any]) -> Any:
    """The fields go by aliases, since pydantic keeps names such as `json` and `copy` for itself."""
    hints, fields = get_type_hints(method, include_extras=True), dict[str, Any]()
    if not inspect.getdoc(method):
        raise TypeError("give it a docstring, which tells the agent what it does.")
    for name, own in list(inspect.signature(method).parameters.items())[1:]:
        if name not in hints or own.kind not in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY):
            raise TypeError(f"{own} must be one named argument with a type, as in {name}: str.")
        default = ... if own.default is own.empty else own.default
        fields[_FIELD + name] = Annotated[hints[name], Field(alias=name)], default
    return create_model(method.__name__, __config__=_EXACT, **fields)


def _error(text: str) -> str:
    return f"Error: {fit_to_show(text[: 10 * _LONGEST_ERROR])[:_LONGEST_ERROR]}"
