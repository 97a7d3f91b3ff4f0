//! Simpler schemas that allow all that a tool's does.

use serde_json::{Map, Value, json};

use super::{Schema, members};

impl Schema<'_> {
    /// Which arguments are required, and nothing of their values.
    pub fn outline(&self) -> Value {
        let forms = self.branches().iter().map(|branch| json!({"required": branch.required()}));
        json!({"type": "object", "anyOf": Value::from_iter(forms), "additionalProperties": true})
    }

    /// The root, with the properties of all its branches as its own. Absent if it has only the one part.
    pub fn flattened(&self) -> Option<Value> {
        let branches = self.branches();
        let first = branches.first().filter(|first| first.0.len() > 1)?;
        let mut properties = Map::new();
        for (key, property) in branches.iter().flat_map(|it| &it.0).flat_map(|part| members(part, "properties")) {
            if !self.spend(property.to_string().len() / 16) {
                break;
            }
            let variants = properties.entry(key).or_insert(json!([])).as_array_mut()?;
            variants.extend((!variants.contains(property)).then(|| property.clone()));
        }
        for property in properties.values_mut() {
            *property = match property.as_array()?.as_slice() {
                [only] => only.clone(),
                variants => self.merged(variants),
            };
        }
        let mut required = first.required();
        for branch in branches {
            let own: std::collections::HashSet<_> = branch.required().into_iter().collect();
            required.retain(|key| own.contains(key));
        }
        let mut root = self.root.clone();
        (root["properties"], root["required"]) = (properties.into(), required.into());
        Some(root)
    }

    fn merged(&self, variants: &[Value]) -> Value {
        let union = json!({"oneOf": variants});
        let schema = Schema::new(self.root);
        match schema.alternatives(&[&union]).choices() {
            Some(choices) if choices.iter().all(|it| it.is_string()) => json!({"type": "string", "enum": choices}),
            _ => union.clone(),
        }
    }
}
