//! Where a card's code comes from: NVRTC if there is one that suits it, and else the PTX embedded in the binary.

use spillway_ir::{Error, Result};

use super::bundle::Bundle;
use super::nvrtc::Nvrtc;
use crate::driver::cuda::{Architecture, version_text};

pub enum Compiler<'a> {
    Nvrtc(Nvrtc),
    Embedded {
        bundle: Bundle<'a>,
        generation: u32,
        set: Architecture,
        /// How to get NVRTC.
        remedy: String,
    },
}

impl<'a> Compiler<'a> {
    /// `nvrtc` is the one found for the card, `set` what its kernels may use, and `cuda` the driver's version.
    pub fn choose(nvrtc: Result<Nvrtc>, bundle: Option<Bundle<'a>>, set: Architecture, cuda: i32) -> Result<Self> {
        let (reason, remedy, bundle) = match (nvrtc, bundle) {
            (Err(Error::Unavailable { reason, remedy }), Some(bundle)) => (reason, remedy, bundle),
            (Err(Error::Unavailable { reason, remedy }), None) => {
                return Err(Error::unavailable(reason, format!("{remedy}; or use a release build, which needs none")));
            }
            (nvrtc, _) => return Ok(Self::Nvrtc(nvrtc?.limited_to(set))),
        };
        let Some(generation) = set.generation().filter(|generation| bundle.generations().contains(generation)) else {
            return Err(Error::unavailable(format!("this build embeds no kernels for {set}, and {reason}"), remedy));
        };
        if cuda < bundle.cuda() {
            let [needed, found] = [bundle.cuda(), cuda].map(version_text);
            return Err(Error::unavailable(
                format!("the embedded kernels need a driver for CUDA {needed}, this one is for {found}, and {reason}"),
                format!("update the NVIDIA driver, or {remedy}"),
            ));
        }
        Ok(Self::Embedded { bundle, generation, set, remedy })
    }

    /// See [`Target::compiler`](crate::driver::Target::compiler).
    pub fn identity(&self) -> String {
        match self {
            Self::Nvrtc(nvrtc) => nvrtc.identity(),
            Self::Embedded { bundle, generation, .. } => {
                let cuda = version_text(bundle.cuda());
                format!("embedded PTX of CUDA {cuda} for compute_{generation}\n{}", super::nvrtc::PRIMITIVES)
            }
        }
    }

    /// Machine code, or PTX that ends in a zero.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        match self {
            Self::Nvrtc(nvrtc) => nvrtc.compile(source),
            Self::Embedded { bundle, set, remedy, .. } => set
                .generations()
                .find_map(|generation| bundle.find(generation, source).transpose())
                .unwrap_or_else(|| Err(Error::unavailable("this build does not embed that kernel", remedy))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_nvrtc_the_embedded_code_serves_or_the_reason_is_given() {
        let bytes = super::super::bundle::tests::sample();
        let compile = |bundle: bool, number, cuda, source| {
            let (nvrtc, bundle) =
                (Error::unavailable("no NVRTC", "get it"), bundle.then(|| Bundle::read(&bytes).unwrap()));
            let compiler = Compiler::choose(Err(nvrtc), bundle, Architecture::new(number, 0), cuda);
            let code = compiler.and_then(|compiler| compiler.compile(source));
            code.map_or_else(|error| error.to_string(), |code| String::from_utf8(code).unwrap())
        };
        for (found, wanted) in [
            (compile(true, 89, 12_010, "first"), "first for 80\0"),
            (compile(true, 121, 13_000, "first"), "first for 90\0"),
            (compile(true, 89, 13_000, "second"), "this build does not embed that kernel; get it"),
            (compile(true, 52, 12_010, "first"), "this build embeds no kernels for sm_52, and no NVRTC; get it"),
            (compile(true, 75, 12_010, "first"), "no kernels for sm_75"),
            (compile(true, 86, 12_000, "first"), "need a driver for CUDA 12.1, this one is for 12.0"),
            (compile(false, 86, 13_000, "first"), "no NVRTC; get it; or use a release build"),
        ] {
            assert!(found.contains(wanted), "{found}");
        }
    }
}
