//! Finds recursion with no way out, which llguidance compiles and then follows for ever or to a dead end.

use std::collections::HashMap;

use serde_json::Value;
use spillway_grammar::Error;

/// Refuses a schema if any value that it lets the model begin could never be finished. Takes linear time.
pub fn check(schema: &Value) -> Result<(), Error> {
    let mut graph = Graph::default();
    graph.schema(schema, schema);
    while let Some((node, schema, document)) = graph.unread.pop() {
        graph.read(node, schema, document);
    }
    let mut finite: Vec<_> = (0..graph.nodes.len()).filter(|&node| graph.nodes[node].lacks == 0).collect();
    while let Some(node) = finite.pop() {
        for waiter in std::mem::take(&mut graph.nodes[node].waiters) {
            let lacks = &mut graph.nodes[waiter].lacks;
            finite.extend((*lacks == 1).then_some(waiter));
            *lacks = lacks.saturating_sub(1);
        }
    }
    match graph.nodes.iter().rev().find_map(|node| node.reference.filter(|_| node.lacks > 0)) {
        Some(reference) => Err(Error::Grammar(format!(
            "no finite value fits `$ref` \"{reference:.200}\", as its recursion has no way out; \
             make a property optional, or add an alternative that does not recurse"
        ))),
        None => Ok(()),
    }
}

/// A schema or a part of one. It has a finite value once `lacks` more of the nodes that it waits for have one.
#[derive(Default)]
struct Node<'a> {
    lacks: usize,
    waiters: Vec<usize>,
    reference: Option<&'a str>,
}

#[derive(Default)]
struct Graph<'a> {
    nodes: Vec<Node<'a>>,
    places: HashMap<*const Value, usize>,
    /// Each with its schema, and the document that its references point into.
    unread: Vec<(usize, &'a Value, &'a Value)>,
}

impl<'a> Graph<'a> {
    fn schema(&mut self, schema: &'a Value, document: &'a Value) -> usize {
        *self.places.entry(schema).or_insert_with(|| {
            let is_document = schema["$id"].as_str().is_some_and(|id| !id.starts_with('#'));
            self.unread.push((self.nodes.len(), schema, if is_document { schema } else { document }));
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        })
    }

    fn wait(&mut self, node: usize, lacks: usize, on: Vec<usize>) {
        self.nodes[node].lacks = lacks;
        on.into_iter().for_each(|other| self.nodes[other].waiters.push(node));
    }

    /// A node that needs `lacks` of these schemas to be finite.
    fn some_of(&mut self, lacks: usize, schemas: Vec<&'a Value>, document: &'a Value) -> usize {
        let on = schemas.into_iter().map(|schema| self.schema(schema, document)).collect();
        self.nodes.push(Node::default());
        self.wait(self.nodes.len() - 1, lacks, on);
        self.nodes.len() - 1
    }

    /// What is not understood counts as finite, and is llguidance's to judge.
    fn read(&mut self, node: usize, schema: &'a Value, document: &'a Value) {
        if !schema.is_object() || schema.get("const").or(schema.get("enum")).is_some() {
            return;
        }
        let list = |key: &str| schema[key].as_array().into_iter().flatten();
        let values = |key: &str| schema[key].as_object().into_iter().flat_map(|map| map.values());
        let inner = values("properties").chain(values("patternProperties")).chain(list("prefixItems"));
        for inner in inner.chain(schema.get("items")).chain(schema.get("additionalProperties")) {
            self.schema(inner, document);
        }

        let reference = schema["$ref"].as_str();
        self.nodes[node].reference = reference;
        let target = reference.and_then(|reference| document.pointer(reference.strip_prefix('#')?));
        let mut needs: Vec<_> = list("allOf").chain(target).map(|part| self.schema(part, document)).collect();
        for union in ["anyOf", "oneOf"].into_iter().filter(|key| list(key).next().is_some()) {
            needs.push(self.some_of(1, list(union).collect(), document));
        }
        let kinds: Vec<_> = list("type").chain([&schema["type"]]).filter_map(Value::as_str).collect();
        if !kinds.is_empty() && kinds.iter().all(|kind| matches!(*kind, "object" | "array")) {
            let shapes = ["object", "array"].into_iter().filter(|kind| kinds.contains(kind)).map(|kind| {
                let members = required_members(schema, kind);
                self.some_of(members.len(), members, document)
            });
            let shapes = shapes.collect();
            let either = self.some_of(1, Vec::new(), document);
            self.wait(either, 1, shapes);
            needs.push(either);
        }
        self.wait(node, needs.len(), needs);
    }
}

/// The schemas of what an object or an array cannot do without.
fn required_members<'a>(schema: &'a Value, kind: &str) -> Vec<&'a Value> {
    if kind == "object" {
        let other = schema.get("additionalProperties").filter(|_| schema.get("patternProperties").is_none());
        let names = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        return names.filter_map(|name| schema["properties"].get(name).or(other)).collect();
    }
    let items = schema["prefixItems"].as_array().into_iter().flatten().chain(schema.get("items"));
    items.take(schema["minItems"].as_u64().unwrap_or(0) as usize).collect()
}
