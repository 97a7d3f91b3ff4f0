//! A model's id on the hub: `OWNER/NAME`, or `OWNER/NAME:TAG`.

use std::path::Path;

#[derive(Debug, Clone, Copy)]
pub struct HubId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    /// Picks one of a repository's GGUF models.
    pub tag: Option<&'a str>,
}

impl<'a> HubId<'a> {
    /// `None` if `given` is no hub id, or is a path that exists.
    pub fn unless_path(given: &'a Path) -> Option<Self> {
        given.to_str().and_then(Self::parse).filter(|_| !given.exists())
    }

    pub fn parse(text: &'a str) -> Option<Self> {
        let legal = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (repository, tag) = text.split_once(':').map_or((text, None), |(repository, tag)| (repository, Some(tag)));
        let (owner, name) = repository.split_once('/')?;
        let legal_tag = |tag: &str| !tag.is_empty() && !tag.contains(|c: char| c.is_control() || c == '@');
        (legal(owner) && legal(name) && tag.is_none_or(legal_tag)).then_some(Self { owner, name, tag })
    }
}

impl std::fmt::Display for HubId<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        self.tag.map_or(Ok(()), |tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_hub_ids() {
        assert_eq!(HubId::parse("Qwen/Qwen3.5-0.8B").unwrap().name, "Qwen3.5-0.8B");
        assert_eq!(HubId::parse("a/b-GGUF:Q4_K_M").unwrap().tag, Some("Q4_K_M"));
        for text in [
            "a/b:", "C:/a/b", "", "name", "./name", "../name", "/name", "a/b/c", "a/..", "a/", "~/name", "a/b c",
            "C:\\a/b",
        ] {
            assert!(HubId::parse(text).is_none(), "{text}");
        }
    }
}
