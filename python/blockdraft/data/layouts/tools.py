"""Tools and calls of them, in the form that chat templates take."""

from blockdraft.data.layouts.values import Fields, first, objects, structure
from blockdraft.data.rows import BadRecord, Message


def _function(value: Fields, what: str) -> Fields:
    function = structure(value.get("function") or value, what)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"{what} has no name")
    return function


def _tool(tool: Fields) -> Message:
    function = {
        "parameters" if name == "input_schema" else name: value
        for name, value in _function(tool, "a tool").items()
        if name != "cache_control" and (name, value) not in (("type", "function"), ("type", "custom"))
    }
    if "parameters" in function:
        function["parameters"] = structure(function["parameters"] or {}, "a tool's `parameters`")
    return {"type": "function", "function": function}


def tools_of(fields: Fields) -> list[Message]:
    return [_tool(tool) for tool in objects(first(fields, "tools", "functions"), "`tools`")]


def tool_call(call: Fields) -> Message:
    function = _function(call, "a tool call")
    arguments = first(function, "arguments", "parameters", "input", "args")
    arguments = structure(arguments or {}, "a tool call's `arguments`")
    if not isinstance(arguments, dict):
        raise BadRecord("a tool call's `arguments` is not an object")
    identity = {"id": given} if (given := first(call, "call_id", "id")) else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
