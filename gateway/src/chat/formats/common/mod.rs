//! What several formats share.

pub mod json;
pub mod json_calls;
pub mod untyped;

/// Whether `head` begins with one of the `starts`. Absent if it is too short to tell.
pub fn begins_with(head: &str, starts: &[impl AsRef<str>]) -> Option<bool> {
    let is_begun = starts.iter().any(|start| head.starts_with(start.as_ref()));
    (is_begun || !starts.iter().any(|start| start.as_ref().starts_with(head))).then_some(is_begun)
}

/// The grammar of `one`, or of `several` with `between` them.
pub fn repeated(one: &str, between: &str, several: bool) -> String {
    if several { format!("{one} ({between} {one})*") } else { one.into() }
}

pub fn random_letters(mut random: fastrand::Rng, length: usize) -> String {
    (0..length).map(|_| random.alphanumeric()).collect()
}
