//! Rewrites a schema so that llguidance enforces, or refuses by name, the keywords that it would pass over in silence.

use serde_json::{Value, json};
use spillway_grammar::Error;

/// Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
pub const HOLD_SCHEMAS: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"];
pub const MAP_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// llguidance keeps numbers as `f64`.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

pub fn normalize(schema: &mut Value) -> Result<(), Error> {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(normalize),
        _ => return Ok(()),
    };
    // Under an older draft, the keywords of later ones would be ignored. The older forms are read under any.
    keywords.shift_remove("$schema");
    // It means nothing here, but would hide `prefixItems`.
    if !keywords.get("items").is_some_and(Value::is_array) {
        keywords.shift_remove("additionalItems");
    }
    keywords.retain(|keyword, value| !asserts_nothing(keyword, value));
    // OpenAPI's way to allow null.
    if keywords.get("nullable") == Some(&Value::Bool(true))
        && let Some(name) = keywords.get_mut("type").filter(|name| name.is_string())
    {
        *name = json!([name, "null"]);
    }
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            (keyword @ ("const" | "enum"), value) if !is_exact(value) => {
                return Err(Error::Grammar(format!("`{keyword}` has an integer beyond 2^53")));
            }
            (keyword, Value::Object(schemas)) if MAP_SCHEMAS.contains(&keyword) => {
                schemas.values_mut().try_for_each(normalize)?;
            }
            (keyword, value) if HOLD_SCHEMAS.contains(&keyword) => normalize(value)?,
            _ => {}
        }
    }
    Ok(())
}

/// Generators of schemas write these, which llguidance would refuse.
pub fn asserts_nothing(keyword: &str, value: &Value) -> bool {
    keyword == "uniqueItems" && *value == false || keyword == "propertyNames" && *value == json!({"type": "string"})
}

fn is_exact(value: &Value) -> bool {
    match value {
        Value::Number(number) => {
            let whole = number.as_i128().unwrap_or_else(|| number.as_f64().unwrap_or_default() as i128);
            whole.unsigned_abs() <= MAX_EXACT_INTEGER.into()
        }
        Value::Array(items) => items.iter().all(is_exact),
        Value::Object(members) => members.values().all(is_exact),
        _ => true,
    }
}
