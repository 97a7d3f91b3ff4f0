//! What each generation of NVIDIA cards offers our kernels.

use std::fmt;
use std::str::FromStr;

use crate::driver::{Target, TensorCores};

/// All that decides which kernels a card gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Architecture {
    /// 86 for sm_86.
    pub number: u32,
    /// Bytes that a block may have.
    pub shared_memory: usize,
    pub warpgroups: bool,
}

impl Architecture {
    /// One for each limit on shared memory in each generation.
    pub const KNOWN: [Self; 9] = [
        Self::new(60, 48 << 10),
        Self::new(70, 96 << 10),
        Self::new(75, 64 << 10),
        Self::new(80, 163 << 10),
        Self::new(86, 99 << 10),
        Self::new(89, 99 << 10),
        Self::new(90, 227 << 10),
        Self::new(100, 227 << 10),
        Self::new(120, 99 << 10),
    ];

    pub const fn new(number: u32, shared_memory: usize) -> Self {
        Self { number, shared_memory, warpgroups: number == 90 }
    }

    /// What both have.
    pub fn limited_to(self, other: Self) -> Self {
        Self {
            number: self.number.min(other.number),
            shared_memory: self.shared_memory.min(other.shared_memory),
            warpgroups: self.warpgroups && other.warpgroups,
        }
    }

    /// The virtual architecture of its embedded PTX, if there is one.
    pub fn generation(self) -> Option<u32> {
        [90, 80, 75, 70, 60].into_iter().find(|&oldest| self.number >= oldest)
    }

    /// The generations whose embedded PTX it runs, its own first. Volta and Turing have only their tensor cores' kernels
    /// to themselves.
    pub fn generations(self) -> impl Iterator<Item = u32> {
        self.generation().into_iter().chain((70..80).contains(&self.number).then_some(60))
    }

    /// Whether it has PDL: its kernels wait for the one before them, and so may be launched early.
    pub fn overlaps_kernels(self) -> bool {
        self.number >= 90
    }

    /// A card of which nothing else is known.
    pub fn target(self, multiprocessors: usize) -> Target {
        Target {
            family: "cuda",
            multiprocessors,
            shared_memory: self.shared_memory,
            tensor_cores: match self.number {
                ..70 => None,
                70..75 => Some(TensorCores::Volta),
                75..80 => Some(TensorCores::Turing),
                80.. => Some(TensorCores::Ampere),
            },
            warpgroups: self.warpgroups,
            ..Target::default()
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.number)
    }
}

impl FromStr for Architecture {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::KNOWN.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("{text:?} is none of {}", Self::KNOWN.map(|known| known.to_string()).join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forced_set_has_nothing_that_either_card_lacks() {
        let forced = |card: &str, set: &str| {
            let both = card.parse::<Architecture>().unwrap().limited_to(set.parse().unwrap());
            let Target { tensor_cores, warpgroups, shared_memory, .. } = both.target(1);
            (both.generation().unwrap(), tensor_cores, warpgroups, both.overlaps_kernels(), shared_memory >> 10)
        };
        assert_eq!(forced("sm_90", "sm_60"), (60, None, false, false, 48));
        assert_eq!(forced("sm_90", "sm_86"), (80, Some(TensorCores::Ampere), false, false, 99));
        assert_eq!(forced("sm_90", "sm_120"), (90, Some(TensorCores::Ampere), false, true, 99));
        assert_eq!(forced("sm_90", "sm_90"), (90, Some(TensorCores::Ampere), true, true, 227));
        assert_eq!(forced("sm_120", "sm_90"), (90, Some(TensorCores::Ampere), false, true, 99));
        assert_eq!(forced("sm_75", "sm_120"), (75, Some(TensorCores::Turing), false, false, 64));
        assert!("86".parse::<Architecture>().unwrap_err().contains("sm_86"));
    }
}
