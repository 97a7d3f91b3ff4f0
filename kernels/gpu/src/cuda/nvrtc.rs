//! NVIDIA's run-time compiler. It is loaded here, as `cudarc` knows only one major version's file names.

use std::env;
use std::ffi::{CString, OsString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::{Library, Symbol};
use spillway_backend::{Error, Result};

use super::Architecture;

pub const PRIMITIVES: &str = include_str!("../../device/cuda.cuh");
/// With the value `off`, no NVRTC is looked for.
const SWITCH: &str = "SPILLWAY_NVRTC";

/// Newest first. Version 13 has dropped cards before Turing, for which 12 is then tried.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
};

type Program = *mut c_void;

/// A compiler for one architecture.
pub struct Nvrtc {
    library: Library,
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

fn load(path: &Path) -> Option<Library> {
    // Windows would not otherwise look for the libraries that it needs beside it.
    #[cfg(windows)]
    if path.is_absolute() {
        use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
        // SAFETY: NVRTC's initializers have no preconditions.
        return unsafe { Library::load_with_flags(path.as_os_str(), LOAD_WITH_ALTERED_SEARCH_PATH) }
            .ok()
            .map(Into::into);
    }
    // SAFETY: NVRTC's initializers have no preconditions.
    unsafe { Library::new(path.as_os_str()) }.ok()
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
            let mut compiler = Self { library, version: (0, 0), architecture, instructions: architecture };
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
            self.symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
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

    /// # Safety
    /// `T` must be the function's type.
    unsafe fn symbol<T>(&self, name: &str) -> Result<Symbol<'_, T>> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.library.get(name.as_bytes()) }.map_err(|_| Error::Failed(format!("NVRTC lacks {name}")))
    }

    /// Compiles to machine code.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.run(source, self.instructions, &[&self.machine()], "nvrtcGetCUBIN")
    }

    /// Compiles to machine code, and returns what the assembler says of its registers and memory.
    pub fn resources(&self, source: &str) -> Result<String> {
        let log =
            self.run(source, self.instructions, &[&self.machine(), "--ptxas-options=-v"], "nvrtcGetProgramLog")?;
        Ok(String::from_utf8_lossy(&log).into())
    }

    /// Compiles to PTX that ends in a zero, for any generation that this NVRTC knows. Later cards can run it too,
    /// unless it is for `warpgroups`.
    pub fn ptx(&self, source: &str, generation: u32, warpgroups: bool) -> Result<Vec<u8>> {
        let target = format!("--gpu-architecture=compute_{generation}{}", if warpgroups { "a" } else { "" });
        self.run(source, generation, &[&target], "nvrtcGetPTX")
    }

    fn machine(&self) -> String {
        format!("--gpu-architecture=sm_{}{}", self.architecture, if self.architecture == 90 { "a" } else { "" })
    }

    /// Compiles, and returns what `getter` then gives.
    fn run(&self, source: &str, instructions: u32, options: &[&str], getter: &str) -> Result<Vec<u8>> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            *const c_void,
            *const c_void,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, *const *const c_char) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
        let text = |text: &str| CString::new(text).map_err(|error| Error::Invalid(error.to_string()));
        let source = text(&format!("#define ARCHITECTURE {instructions}\n{PRIMITIVES}{source}"))?;
        let options = options.iter().chain(&["--std=c++17", "--disable-warnings", "-default-device"]);
        let texts = options.map(|option| text(option)).collect::<Result<Vec<_>>>()?;
        let options = Vec::from_iter(texts.iter().map(|option| option.as_ptr()));
        // SAFETY: the signatures are those in nvrtc.h, the strings outlive the calls, and the program is destroyed once.
        unsafe {
            let (compile, destroy) =
                (self.symbol::<Compile>("nvrtcCompileProgram")?, self.symbol::<Destroy>("nvrtcDestroyProgram")?);
            let mut program = null_mut();
            let status =
                self.symbol::<Create>("nvrtcCreateProgram")?(&mut program, source.as_ptr(), null(), 0, null(), null());
            if status != 0 {
                return Err(Error::Failed(format!("nvrtcCreateProgram failed with status {status}")));
            }
            let result = match compile(program, options.len() as c_int, options.as_ptr()) {
                0 => self.fetch(program, getter),
                status => self.fetch(program, "nvrtcGetProgramLog").and_then(|log| {
                    let log = String::from_utf8_lossy(&log);
                    Err(Error::Failed(format!(
                        "NVRTC failed with status {status}: {}",
                        log.trim_end_matches('\0').trim()
                    )))
                }),
            };
            destroy(&mut program);
            result
        }
    }

    /// Calls a getter and its companion that tells the size.
    ///
    /// # Safety
    /// The program must be live.
    unsafe fn fetch(&self, program: Program, getter: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the signatures are those in nvrtc.h, and the buffer has the size that NVRTC asked for.
        unsafe {
            self.symbol::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(&format!("{getter}Size"))?(
                program, &mut size,
            );
            let mut bytes = vec![0; size];
            self.symbol::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(getter)?(program, bytes.as_mut_ptr());
            Ok(bytes)
        }
    }
}
