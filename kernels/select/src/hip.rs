//! AMD cards, or why this build cannot use them.

#[cfg(feature = "hip")]
pub use spillway_hip::{device_count, open, version};

#[cfg(not(feature = "hip"))]
pub use self::absent::{device_count, open, version};

#[cfg(not(feature = "hip"))]
mod absent {
    use std::path::Path;
    use std::sync::Arc;

    use spillway_gpu::driver::Driver;
    use spillway_ir::{Error, Result};

    const REMEDY: &str = if cfg!(windows) {
        "AMD cards work only under Linux or WSL2; or use --device cpu"
    } else {
        "take the release's -hip archive for ROCm 6, or its -hip-rocm7 one, or build with `cargo build --release \
         --features hip`; or use --device cpu"
    };

    /// Under WSL2 an AMD card has no device file of its own, and on Windows its driver brings a HIP runtime.
    fn has_card() -> bool {
        let exists = |path: &str| Path::new(path).exists();
        let system = std::env::var("SystemRoot").unwrap_or_default();
        let mut runtimes =
            ["", "_6", "_7"].into_iter().map(|version| format!("{system}/System32/amdhip64{version}.dll"));
        exists("/dev/kfd") || exists("/dev/dxg") && exists("/opt/rocm") || runtimes.any(|file| exists(&file))
    }

    pub fn version() -> Result<String> {
        Err(Error::Failed("not in this build, which lacks `--features hip`".into()))
    }

    pub fn device_count() -> Result<usize> {
        match has_card() {
            true => Err(Error::unavailable("there is an AMD GPU, but this build has no HIP back end", REMEDY)),
            false => Ok(0),
        }
    }

    pub fn open(index: usize) -> Result<Arc<dyn Driver>> {
        Err(Error::unavailable(format!("cannot open hip:{index}: this build has no HIP back end"), REMEDY))
    }
}
