//! How a user names a device.

use std::fmt;
use std::str::FromStr;

/// One entry of `--device`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceSpec {
    /// The first GPU, or the CPU if there is none.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    Hip(usize),
}

impl FromStr for DeviceSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (family, index) = text.split_once(':').unwrap_or((text, "0"));
        match (text, family, index.parse()) {
            ("auto", ..) => Ok(Self::Auto),
            ("cpu", ..) => Ok(Self::Cpu),
            (_, "cuda", Ok(index)) => Ok(Self::Cuda(index)),
            (_, "hip", Ok(index)) => Ok(Self::Hip(index)),
            _ => Err(format!("{text:?} is not a device; use auto, cpu, cuda:N or hip:N")),
        }
    }
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Hip(index) => write!(f, "hip:{index}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specs_round_trip_and_others_are_refused() {
        for text in ["auto", "cpu", "cuda:0", "cuda:7", "hip:1"] {
            assert_eq!(text.parse::<DeviceSpec>().unwrap().to_string(), text);
        }
        assert_eq!("cuda".parse(), Ok(DeviceSpec::Cuda(0)));
        for text in ["", "gpu", "cpu:0", "cuda:", "cuda:-1", "cuda:0:1"] {
            assert!(text.parse::<DeviceSpec>().is_err(), "{text}");
        }
    }
}
