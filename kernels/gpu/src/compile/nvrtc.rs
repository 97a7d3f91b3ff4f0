//! NVIDIA's run-time compiler. It is loaded here, as `cudarc` knows only one major version's file names.

use std::env;
use std::ffi::{OsString, c_int};
use std::path::{Path, PathBuf};

use libloading::Library;
use spillway_ir::{Error, Result};

use crate::compile::rtc::{Rtc, load};
use crate::driver::cuda::Architecture;

pub const PRIMITIVES: &str =
    concat!(include_str!("../../csrc/platform/cuda.cuh"), include_str!("../../csrc/platform/cuda_hopper.cuh"));
/// With the value `off`, no NVRTC is looked for.
const SWITCH: &str = "SPILLWAY_NVRTC";

/// Newest first. Version 13 has dropped cards before Turing, for which 12 is then tried.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
};

/// A compiler for one architecture.
pub struct Nvrtc {
    library: Library,
    _builtins: Vec<Library>,
    version: (c_int, c_int),
    architecture: u32,
    /// The architecture whose instructions the primitives use.
    instructions: u32,
}

/// The library path, the program's own folder, and then those of CUDA toolkits.
fn folders() -> impl Iterator<Item = PathBuf> {
    let beside = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).filter(|root| !root.is_empty());
    let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(OsString::from)).map(PathBuf::from);
    let within = |root: PathBuf| [root.join("lib64"), root.join("lib"), root.join("bin"), root.join("bin").join("x64")];
    [PathBuf::new()].into_iter().chain(beside).chain(toolkits.flat_map(within))
}

/// On Windows, NVRTC loads these by name when it first compiles, and finds them only on `PATH` or already loaded.
fn builtins_beside(nvrtc: &Path) -> Vec<PathBuf> {
    let files = nvrtc.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    files
        .filter(|file| file.file_name().to_string_lossy().starts_with("nvrtc-builtins64_"))
        .map(|file| file.path())
        .collect()
}

impl Nvrtc {
    /// Finds an NVRTC that can compile for an architecture (90 for sm_90) and is no newer than the driver's major
    /// version.
    pub fn open(architecture: u32, driver_major: i32) -> Result<Self> {
        if let Some(value) = env::var_os(SWITCH).filter(|value| !value.is_empty()) {
            return Err(match value.eq_ignore_ascii_case("off") {
                true => Error::unavailable(format!("NVRTC is turned off by {SWITCH}"), format!("unset {SWITCH}")),
                false => Error::Invalid(format!("{SWITCH} is {value:?}, and can only be \"off\"")),
            });
        }
        let mut reason = format!("NVRTC, which compiles the kernels, was not found (tried {})", NAMES.join(", "));
        for path in folders().flat_map(|folder| NAMES.iter().map(move |name| folder.join(name))) {
            let Some(library) = load(&path) else { continue };
            let _builtins = builtins_beside(&path).iter().filter_map(|file| load(file)).collect();
            let mut compiler = Self { library, _builtins, version: (0, 0), architecture, instructions: architecture };
            match compiler.check(driver_major) {
                Ok(()) => return Ok(compiler),
                Err(error) => reason = format!("{} is unusable: {error}", path.display()),
            }
        }
        let major = if architecture < 75 { 12 } else { driver_major.min(13) };
        let remedy = format!(
            "install NVRTC {major} from the CUDA toolkit, and set CUDA_HOME or put its folder on the library path"
        );
        Err(Error::unavailable(reason, remedy))
    }

    fn check(&mut self, driver_major: i32) -> Result<()> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the signature is the one in nvrtc.h, and both pointers are valid.
        unsafe {
            self.calls().symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("Version")?(
                &mut major, &mut minor,
            )
        };
        self.version = (major, minor);
        if major > driver_major {
            return Err(Error::Failed(format!("it is for CUDA {major}, and the driver for CUDA {driver_major}")));
        }
        self.compile("").map(drop)
    }

    /// Keeps to the instructions of an older architecture, if that is one.
    pub fn limited_to(self, set: Architecture) -> Self {
        Self { instructions: self.architecture.min(set.number), ..self }
    }

    /// Its CUDA version, as the driver counts: 12010 for 12.1.
    pub fn cuda(&self) -> i32 {
        1000 * self.version.0 + 10 * self.version.1
    }

    /// Names the compiler, the architecture and the primitives, on all of which compiled code depends.
    pub fn identity(&self) -> String {
        let Self { version: (major, minor), architecture, instructions, .. } = *self;
        let limit = if instructions < architecture { format!(", limited to sm_{instructions}") } else { String::new() };
        format!("nvrtc {major}.{minor} sm_{architecture}{limit}\n{PRIMITIVES}")
    }

    fn calls(&self) -> Rtc<'_> {
        Rtc(&self.library, "nvrtc")
    }

    /// Compiles to machine code.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.run(source, self.instructions, &[&self.machine()], "GetCUBIN")
    }

    /// Compiles to machine code with further options, and returns what the assembler says of its registers and memory.
    pub fn resources(&self, source: &str, options: &[&str]) -> Result<String> {
        let machine = self.machine();
        let options = [&[&machine, "--ptxas-options=-v"], options].concat();
        let log = self.run(source, self.instructions, &options, "GetProgramLog")?;
        Ok(String::from_utf8_lossy(&log).into())
    }

    /// Compiles to PTX that ends in a zero, for any generation that this NVRTC knows. Later cards can run it too,
    /// unless it is for `warpgroups`.
    pub fn ptx(&self, source: &str, generation: u32, warpgroups: bool) -> Result<Vec<u8>> {
        let target = format!("--gpu-architecture=compute_{generation}{}", if warpgroups { "a" } else { "" });
        self.run(source, generation, &[&target], "GetPTX")
    }

    fn machine(&self) -> String {
        format!("--gpu-architecture=sm_{}{}", self.architecture, if self.architecture == 90 { "a" } else { "" })
    }

    /// Compiles, and returns what `getter` then gives.
    fn run(&self, source: &str, instructions: u32, options: &[&str], getter: &str) -> Result<Vec<u8>> {
        let options = [options, &["--std=c++17", "--disable-warnings", "-default-device"]].concat();
        // NVRTC 12.9 crashes on Blackwell's block-format GEMMs if they have this hint.
        let mend =
            if self.architecture >= 100 && self.version.0 == 12 { "#define prefetch(at) (void)(at)\n" } else { "" };
        self.calls().compile(
            &format!("#define ARCHITECTURE {instructions}\n{PRIMITIVES}{mend}{source}"),
            &options,
            getter,
        )
    }
}
