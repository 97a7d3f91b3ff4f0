//! Fault injection, to see faults contained on any device.

use std::str::FromStr;

use spillway_ir::{Error, Result};
use wildmatch::WildMatch;

use super::history::Stage;
use crate::DeviceSpec;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    Wrong,
    Nan,
    Segfault,
    Abort,
    /// An error after which every call to the device fails.
    Poison,
    Hang,
}

const FLAWS: [(&str, Flaw); 6] = [
    ("wrong", Flaw::Wrong),
    ("nan", Flaw::Nan),
    ("segfault", Flaw::Segfault),
    ("abort", Flaw::Abort),
    ("poison", Flaw::Poison),
    ("hang", Flaw::Hang),
];

/// `FLAW:GLOB` spoils the self-tests of the kernels that match. `FLAW:GLOB:serving` spoils the steps that use one.
#[derive(Debug, Clone)]
pub struct Injection {
    flaw: Flaw,
    kernels: WildMatch,
    serving: bool,
}

impl FromStr for Injection {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (rest, serving) = text.strip_suffix(":serving").map_or((text, false), |rest| (rest, true));
        let parsed = rest.split_once(':').filter(|(_, glob)| !glob.contains(':')).and_then(|(name, glob)| {
            let &(_, flaw) = FLAWS.iter().find(|(known, _)| *known == name)?;
            Some(Self { flaw, kernels: WildMatch::new(glob), serving })
        });
        let flaws = FLAWS.map(|(name, _)| name).join(", ");
        parsed.ok_or_else(|| format!("give FLAW:GLOB or FLAW:GLOB:serving, where FLAW is one of {flaws}"))
    }
}

impl Injection {
    /// The flaw of a program, and how many of its steps pass before it shows.
    pub(super) fn flaw(&self, stage: &Stage) -> Option<(Flaw, usize)> {
        /// The steps with which a worker warms up.
        const WARM_UP: usize = 2;
        let (kernels, sound_steps) = match stage {
            Stage::SelfTest(kernel) if !self.serving => (std::slice::from_ref(kernel), 0),
            Stage::Serving(kernels) if self.serving => (&kernels[..], WARM_UP),
            _ => return None,
        };
        let matches = |name: &String| name.rsplit('.').take(1).chain([name.as_str()]).any(|n| self.kernels.matches(n));
        kernels.iter().any(matches).then_some((self.flaw, sound_steps))
    }
}

impl Flaw {
    /// Comes before a step. An NVIDIA card really hangs, or really has its context ruined.
    pub(super) fn strike(self, device: DeviceSpec) -> Result<()> {
        match (self, device) {
            (Self::Wrong | Self::Nan, _) => Ok(()),
            (Self::Poison | Self::Hang, DeviceSpec::Cuda(index)) => {
                spillway_gpu::device_query::inject_cuda_fault(index, self == Self::Hang)
            }
            (Self::Poison, _) => Err(Error::Failed("an injected fault".into())),
            (Self::Hang, _) => block(),
            (Self::Abort, _) => std::process::abort(),
            (Self::Segfault, _) => {
                // SAFETY: the first page is never mapped, so the write traps and changes nothing.
                unsafe { std::ptr::dangling_mut::<u64>().write_volatile(0) };
                Ok(())
            }
        }
    }

    /// Comes after a step, for each value that it gave.
    pub(super) fn spoil(self, value: &mut f32) {
        match self {
            Self::Wrong => *value *= 1.25,
            Self::Nan => *value = f32::NAN,
            _ => {}
        }
    }
}

pub(super) fn block() -> ! {
    loop {
        std::thread::park();
    }
}
