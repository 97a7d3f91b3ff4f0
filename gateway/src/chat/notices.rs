//! What the reply tells a client of the changes that its conversation needed.

const MAX_NOTICES: usize = 8;
const MAX_TYPE_BYTES: usize = 48;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Notices(Vec<String>);

impl Notices {
    pub fn add(&mut self, notice: impl Into<String>) {
        let notice = notice.into();
        if self.0.len() < MAX_NOTICES && !self.0.contains(&notice) {
            self.0.push(notice);
        }
    }

    /// Records that content of this type is left out, and gives the note that the model reads in its place.
    pub fn omit(&mut self, kind: &str) -> String {
        let kind = plain(kind);
        self.add(format!("content of type {kind}, which the model cannot read, was replaced by a note"));
        format!("[{kind} omitted: this model cannot read it]")
    }

    pub fn omit_tool(&mut self, kind: &str) {
        self.add(format!("the tool {} was left out, as this server runs no tools", plain(kind)));
    }

    pub fn sentence(&self) -> Option<String> {
        (!self.0.is_empty()).then(|| self.0.join("; "))
    }
}

/// A client chooses the type's name, so only one that looks like a name is repeated.
fn plain(kind: &str) -> &str {
    let is_name = kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_name && (1..=MAX_TYPE_BYTES).contains(&kind.len()) { kind } else { "unknown" }
}
