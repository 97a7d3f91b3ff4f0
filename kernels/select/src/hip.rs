//! AMD cards, or why this build cannot use them.

#[cfg(feature = "hip")]
pub use spillway_hip::{device_count, open, version};

#[cfg(not(feature = "hip"))]
pub use self::absent::{device_count, open, version};

#[cfg(not(feature = "hip"))]
mod absent {
    use std::sync::Arc;

    use spillway_gpu::driver::Driver;
    use spillway_ir::{Error, Result};

    const REMEDY: &str = "install ROCm 6 or 7, and take the release's -hip archive or build with `cargo build \
                          --release --features hip`; or use --device cpu";

    pub fn version() -> Result<String> {
        Err(Error::Failed("not in this build, which lacks `--features hip`".into()))
    }

    pub fn device_count() -> Result<usize> {
        match std::path::Path::new("/dev/kfd").exists() {
            true => Err(Error::unavailable("there is an AMD GPU, but this build has no HIP back end", REMEDY)),
            false => Ok(0),
        }
    }

    pub fn open(index: usize) -> Result<Arc<dyn Driver>> {
        Err(Error::unavailable(format!("cannot open hip:{index}: this build has no HIP back end"), REMEDY))
    }
}
