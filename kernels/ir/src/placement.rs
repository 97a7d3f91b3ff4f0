//! Weight placement: where a matrix lies.

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Placement {
    Device,
    /// Host memory that a GPU reads directly.
    Pinned,
    /// Ordinary host memory. The CPU computes with it.
    Cpu,
    /// Its file, of which the system keeps in memory what it can. The CPU computes with it.
    Mapped,
    /// For routed experts only: their file, under a cache in host memory that holds what a GPU's cache lacks.
    Tiered,
}

impl Placement {
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::Cpu => "cpu",
            Self::Mapped => "mmap",
            Self::Tiered => "tiered",
        }
    }

    /// Whether steps go on reading its file.
    pub fn reads_file(self) -> bool {
        matches!(self, Self::Mapped | Self::Tiered)
    }

    pub fn needs_cpu(self) -> bool {
        matches!(self, Self::Cpu | Self::Mapped)
    }
}
