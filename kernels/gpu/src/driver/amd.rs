//! What the kernels need to know of AMD cards, and their compiler. The driver is the crate `spillway-hip`.

pub use crate::compile::hiprtc::Hiprtc;

const PRIMITIVES: &str = include_str!("../../csrc/platform/hip.cuh");

/// The kernel `await_word`, which ends when a word has a value. Its arguments are the word's address and that value, in
/// 8 bytes each.
pub const AWAIT_WORD: &str = "
struct Args { const unsigned* word; unsigned long long value; };
KERNEL(await_word, 32, 1, Args) { if (threadIdx.x == 0) await_flag(args.word, args.value); }
";

/// A generation of matrix instructions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cores {
    Rdna3,
    Rdna4,
    Cdna,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Architecture {
    /// As the runtime names it, with any features: `gfx90a:sramecc+:xnack-`.
    pub name: String,
    /// Lanes in a wave.
    pub wave: usize,
    /// Nanoseconds in a tick of its steady clock.
    pub tick: u32,
}

impl Architecture {
    /// Its bf16 matrix instructions, if the kernels know them.
    pub fn cores(&self) -> Option<Cores> {
        match (self.name.split(':').next()?.strip_prefix("gfx")?.as_bytes(), self.wave) {
            ([b'1', b'1', b'0' | b'5', _], 32) => Some(Cores::Rdna3),
            ([b'1', b'2', b'0', _], 32) => Some(Cores::Rdna4),
            (b"90a" | [b'9', b'4' | b'5', _], 64) => Some(Cores::Cdna),
            _ => None,
        }
    }

    /// The whole text of a kernel, with the primitives.
    pub fn program(&self, source: &str) -> String {
        let (start, end) = ("namespace spillway {", "#pragma clang force_cuda_host_device end\n}");
        format!("#define NANOSECONDS_PER_TICK {}\n{start}\n{PRIMITIVES}{source}\n{end}\n", self.tick)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matrix_cores_are_known_by_name_and_wave_size() {
        for (name, wave, cores) in [
            ("gfx1201", 32, Some(Cores::Rdna4)),
            ("gfx1201", 64, None),
            ("gfx1100", 32, Some(Cores::Rdna3)),
            ("gfx1151", 32, Some(Cores::Rdna3)),
            ("gfx1250", 32, None),
            ("gfx1030", 32, None),
            ("gfx90a:sramecc+:xnack-", 64, Some(Cores::Cdna)),
            ("gfx942", 64, Some(Cores::Cdna)),
            ("gfx908", 64, None),
            ("gfx90c", 64, None),
            ("", 64, None),
        ] {
            assert_eq!(Architecture { name: name.into(), wave, tick: 10 }.cores(), cores, "{name}");
        }
    }
}
