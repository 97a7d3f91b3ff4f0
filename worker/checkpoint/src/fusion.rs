//! Fused projections: several modules of one input whose rows are stored in one tensor.

use std::ops::Range;

/// The tensor holds `groups` runs of all its parts.
pub struct Fusion {
    /// The fused module within its layer.
    pub name: &'static str,
    /// The member that each part belongs to, and its rows in one group. A member's parts are neighbours, and it holds
    /// all groups of one before the next.
    pub parts: Vec<(&'static str, usize)>,
    pub groups: usize,
}

impl Fusion {
    /// One member after another.
    pub fn stacked(name: &'static str, parts: &[(&'static str, usize)]) -> Self {
        Self { name, parts: parts.into(), groups: 1 }
    }

    pub fn rows(&self) -> usize {
        self.groups * self.parts.iter().map(|(_, rows)| rows).sum::<usize>()
    }

    pub fn members(&self) -> impl Iterator<Item = &'static str> {
        self.parts.chunk_by(|one, next| one.0 == next.0).map(|parts| parts[0].0)
    }

    /// If a canonical name is that of a member's matrix, its layer's part of the name, and the member.
    pub fn member_of<'a>(&self, name: &'a str) -> Option<(&'a str, &'static str)> {
        let module = name.strip_suffix(".weight")?;
        self.members().find_map(|member| Some((module.strip_suffix(member)?, member)))
    }

    /// The rows of the fused tensor that make a member.
    pub fn split(&self, member: &str) -> Vec<Range<usize>> {
        let stride = self.rows() / self.groups;
        let own = self.offsets().filter(|(name, _)| *name == member);
        own.flat_map(|(_, part)| (0..self.groups).map(move |group| shifted(&part, group * stride))).collect()
    }

    /// The rows of the stacked members that make the fused tensor.
    pub fn join(&self) -> Vec<Range<usize>> {
        let run =
            |group: usize, part: Range<usize>| shifted(&(0..part.len()), self.groups * part.start + group * part.len());
        (0..self.groups).flat_map(|group| self.offsets().map(move |(_, part)| run(group, part))).collect()
    }

    /// Where each part lies within a group.
    fn offsets(&self) -> impl Iterator<Item = (&'static str, Range<usize>)> {
        self.parts.iter().scan(0, |end, &(member, rows)| {
            *end += rows;
            Some((member, *end - rows..*end))
        })
    }
}

fn shifted(rows: &Range<usize>, by: usize) -> Range<usize> {
    rows.start + by..rows.end + by
}

#[cfg(test)]
mod tests {
    use super::Fusion;

    #[test]
    fn splitting_and_joining_follow_the_groups() {
        let fusion = Fusion { name: "qkz", parts: vec![("qk", 1), ("qk", 1), ("z", 2)], groups: 2 };
        assert_eq!((fusion.split("qk"), fusion.split("z")), (vec![0..1, 4..5, 1..2, 5..6], vec![2..4, 6..8]));
        assert_eq!(fusion.join(), [0..1, 2..3, 4..6, 1..2, 3..4, 6..8]);
    }
}
