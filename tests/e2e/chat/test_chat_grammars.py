"""A real model, too small to do so by itself, is held to JSON schemas and made to call tools."""

import json

import jsonschema
import openai
import pytest

import harness

PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[一-龥]$"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["city", "code", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
LAMP = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
SCHEMAS = {"weather": PLACE, "lamp": LAMP}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]


@pytest.fixture(scope="module")
def chat(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    usual = {"model": harness.SMOLLM2, "messages": [{"role": "user", "content": "Oslo, please."}], "max_tokens": 200}
    return lambda **body: client.chat.completions.create(**usual | {"seed": 1} | body)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}


def test_every_choice_fits_the_schema(chat):
    for choice in chat(response_format=schema_format(PLACE), temperature=1.5, n=2).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), PLACE)


def test_json_mode_gives_an_object(chat):
    messages = [{"role": "user", "content": "What is 2 + 2? Give just the number."}]
    choice = chat(messages=messages, response_format={"type": "json_object"}, temperature=0).choices[0]
    assert choice.finish_reason == "stop" and isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize("name", [None, "lamp"])
def test_a_forced_call_fits_its_tool(chat, name):
    forced = {"type": "function", "function": {"name": name}} if name else "required"
    choice = chat(tools=TOOLS, tool_choice=forced, parallel_tool_calls=False, temperature=1).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None) and name in (None, call.function.name)
    jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])


def test_a_schema_with_the_most_optional_properties_is_followed_to_its_end(chat, smollm2):
    properties = {f"p{number}": {"type": "boolean"} for number in range(499)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    # Without commas the object ends after one property, which is where the most others could follow.
    vocabulary = json.loads((smollm2 / "tokenizer.json").read_text())["model"]["vocab"]
    bias = {str(vocabulary[token]): -100 for token in (",", ',"', "Ġ,", 'Ġ,"', "{}") if token in vocabulary}
    choice = chat(response_format=schema_format(schema), temperature=0, logit_bias=bias).choices[0]
    value = json.loads(choice.message.content)
    jsonschema.validate(value, schema)
    assert value


def test_a_grammar_whose_masks_outgrow_a_step_is_followed_all_the_same(chat):
    # Each token's letters bring the lexer to a state of its own, in sixty patterns at once.
    patterns = [f"^[a-z ]{{0,9}}{chr(ord('a') + number % 26)}[a-z ]{{{1 + number // 6}}}$" for number in range(60)]
    schema = {"anyOf": [{"type": "string", "pattern": pattern} for pattern in patterns]}
    choice = chat(response_format=schema_format(schema), temperature=0).choices[0]
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), schema)


def test_a_schema_that_cannot_be_enforced_is_refused(chat):
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        chat(response_format=schema_format({"type": "array", "uniqueItems": True}))
    assert refusal.value.param == "response_format"
