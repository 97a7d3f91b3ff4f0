//! A chat template for a folder that has none, because mistral-common builds its prompts in code.

/// The words in capitals after `$` differ by version.
const TEMPLATE: &str = r#"
{%- set users = messages | map(attribute='role') | select('eq', 'user') | list | length -%}
{%- set seen = namespace(users=0) -%}
{{- bos_token -}}
{%- for message in messages -%}
    {%- if message.role == 'system' -%}
        [SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]
    {%- elif message.role == 'user' -%}
        {%- set seen.users = seen.users + 1 -%}
        {%- if tools and seen.users == $TOOLS_TURN -%}
            [AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]
        {%- endif -%}
        [INST]{{ message.content }}[/INST]
    {%- elif message.role == 'tool' -%}
        [TOOL_RESULTS]$RESULT_ID{{ message.content }}[/TOOL_RESULTS]
    {%- else -%}
        $REASONING{{ message.content }}
        {%- for call in message.tool_calls or [] -%}
            $CALL
        {%- endfor -%}
        {{- eos_token -}}
    {%- endif -%}
{%- endfor -%}
"#;
const REASONING: &str = "{% if message.reasoning_content %}[THINK]{{ message.reasoning_content }}[/THINK]{% endif %}";
const RESULT_ID: &str = "{{ message.tool_call_id }}[TOOL_CONTENT]";
const IN_ARRAY: &str = "{{ '[TOOL_CALLS][' if loop.first else ', ' }}\
    {{ {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson }}\
    {{ ']' if loop.last else '' }}";

/// Absent for a version of Tekken whose prompts are not known. `reasons` says that it has `[THINK]`.
pub fn of_version(version: &str, reasons: bool) -> Option<String> {
    let named =
        |id| ["[TOOL_CALLS]{{ call.function.name }}", id, "[ARGS]{{ call.function.arguments | tojson }}"].concat();
    let (tools_turn, result_id, call) = match version {
        "v7" => ("users", RESULT_ID, IN_ARRAY.into()),
        "v11" => ("users", RESULT_ID, named("[CALL_ID]{{ call.id }}")),
        "v13" => ("1", "", named("")),
        _ => return None,
    };
    let reasoning = if reasons { REASONING } else { "" };
    let parts = [("$TOOLS_TURN", tools_turn), ("$RESULT_ID", result_id), ("$REASONING", reasoning), ("$CALL", &call)];
    Some(parts.into_iter().fold(TEMPLATE.into(), |template, (place, part)| template.replace(place, part)))
}
