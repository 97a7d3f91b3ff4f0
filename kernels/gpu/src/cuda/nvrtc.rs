//! NVIDIA's run-time compiler. It is loaded here, as `cudarc` knows only one major version's file names.

use std::ffi::{CString, OsString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use libloading::{Library, Symbol};
use spillway_backend::{Error, Result};

const PRIMITIVES: &str = include_str!("../../device/cuda.cuh");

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
}

impl Nvrtc {
    /// Finds an NVRTC that can compile for an architecture (90 for sm_90) and is no newer than the driver's major
    /// version, on the library path or in a CUDA toolkit.
    pub fn open(architecture: u32, driver_major: i32) -> Result<Self> {
        let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
        let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(OsString::from)).map(PathBuf::from);
        let folders = toolkits.flat_map(|root| ["lib64", "lib", "bin"].map(|folder| root.join(folder)));
        let mut reason = format!("NVRTC, which compiles the kernels, was not found (tried {})", NAMES.join(", "));
        for path in [PathBuf::new()].into_iter().chain(folders).flat_map(|dir| NAMES.iter().map(move |n| dir.join(n))) {
            // SAFETY: NVRTC's initializers have no preconditions.
            let Ok(library) = (unsafe { Library::new(path.as_os_str()) }) else { continue };
            let mut compiler = Self { library, version: (0, 0), architecture };
            match compiler.check(driver_major) {
                Ok(()) => return Ok(compiler),
                Err(error) => reason = format!("{} is unusable: {error}", path.display()),
            }
        }
        let remedy = format!(
            "install NVRTC {driver_major} from the CUDA toolkit, and set CUDA_HOME or put its folder on the library path"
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

    /// Names the compiler, the architecture and the primitives, on all of which compiled code depends.
    pub fn identity(&self) -> String {
        format!("nvrtc {}.{} sm_{}\n{PRIMITIVES}", self.version.0, self.version.1, self.architecture)
    }

    /// # Safety
    /// `T` must be the function's type.
    unsafe fn symbol<T>(&self, name: &str) -> Result<Symbol<'_, T>> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.library.get(name.as_bytes()) }.map_err(|_| Error::Failed(format!("NVRTC lacks {name}")))
    }

    /// Compiles to machine code.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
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
        let text = |text: String| CString::new(text).map_err(|error| Error::Invalid(error.to_string()));
        let source = text(format!("{PRIMITIVES}{source}"))?;
        let extras = if self.architecture == 90 { "a" } else { "" };
        let architecture = text(format!("--gpu-architecture=sm_{}{extras}", self.architecture))?;
        let options = [
            architecture.as_ptr(),
            c"--std=c++17".as_ptr(),
            c"--disable-warnings".as_ptr(),
            c"-default-device".as_ptr(),
        ];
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
                0 => self.fetch(program, "nvrtcGetCUBIN"),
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
