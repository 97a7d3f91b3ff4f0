//! The `tojson` filter of chat templates, which is Python's `json.dumps`: models were trained on its spacing.

use std::fmt::Write;

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

struct Style {
    ascii: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
    sorted: bool,
}

pub fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(MAX_INDENT));
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("separators must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style = Style { ascii: flag("ensure_ascii")?, indent, comma, colon, sorted: flag("sort_keys")? };
    options.assert_all_used()?;
    let mut out = String::new();
    style.value(state, value, 0, &mut out)?;
    Ok(out)
}

/// What the filter gives with no options.
pub fn python_json(value: &serde_json::Value) -> String {
    let style = Style { ascii: false, indent: None, comma: ", ".into(), colon: ": ".into(), sorted: false };
    let mut out = String::new();
    match style.value(&Environment::empty().empty_state(), &Serde(value).into(), 0, &mut out) {
        Ok(()) => crate::json::restore_numbers(out),
        Err(_) => value.to_string(),
    }
}

fn invalid(message: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

impl Style {
    fn value(&self, state: &State, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("the value is nested too deeply for JSON")),
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => write!(out, "{value}")?,
            ValueKind::Number => float(value.clone().try_into()?, out)?,
            ValueKind::String => self.string(&value.to_string(), out)?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(state, value, depth, out)?,
            _ => return Err(invalid("the value has no JSON form")),
        }
        Ok(())
    }

    fn collection(&self, state: &State, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sorted {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.comma);
            }
            self.new_line(depth + 1, out);
            if is_map {
                self.string(&item.to_string(), out)?;
                out.push_str(&self.colon);
                self.value(state, &value.get_item(item)?, depth + 1, out)?;
            } else {
                self.value(state, item, depth + 1, out)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth, out);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(width) = self.indent {
            out.push('\n');
            out.push_str(&" ".repeat(width * depth));
        }
    }

    fn string(&self, text: &str, out: &mut String) -> std::fmt::Result {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ascii && letter > '~' {
                letter.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
            } else {
                out.push(letter);
            }
        }
        Ok(())
    }
}

/// Python's `str` of the value, if it is a float.
pub fn python_float(value: &Value) -> Option<String> {
    let mut out = String::new();
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    float(is_float.then(|| value.clone().try_into().ok())??, &mut out).ok()?;
    Some(out)
}

/// Rust and Python choose the same digits and switch to an exponent at the same sizes; Python signs and pads it.
fn float(number: f64, out: &mut String) -> std::fmt::Result {
    let plain = format!("{number:?}");
    match plain.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => write!(out, "{digits}e{power:+03}"),
        None => out.write_str(&plain),
    }
}
