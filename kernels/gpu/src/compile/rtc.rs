//! The calls that NVRTC and hiprtc have in common, but for their prefix.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};

use libloading::{Library, Symbol};
use spillway_ir::{Error, Result};

type Program = *mut c_void;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, *const c_void, *const c_void) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, *const *const c_char) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

pub fn load(path: &Path) -> Option<Library> {
    // Windows would not otherwise look for the libraries that it needs beside it.
    #[cfg(windows)]
    if path.is_absolute() {
        use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
        // SAFETY: the compilers' initializers have no preconditions.
        return unsafe { Library::load_with_flags(path.as_os_str(), LOAD_WITH_ALTERED_SEARCH_PATH) }
            .ok()
            .map(Into::into);
    }
    // SAFETY: the compilers' initializers have no preconditions.
    unsafe { Library::new(path.as_os_str()) }.ok()
}

/// A run-time compiler's library, and the prefix of its functions: `nvrtc` or `hiprtc`.
pub struct Rtc<'a>(pub &'a Library, pub &'static str);

impl Rtc<'_> {
    /// # Safety
    /// `T` must be the function's type.
    pub unsafe fn symbol<T>(&self, name: &str) -> Result<Symbol<'_, T>> {
        let Self(library, prefix) = self;
        // SAFETY: the caller vouches for the type.
        unsafe { library.get(format!("{prefix}{name}").as_bytes()) }
            .map_err(|_| Error::Failed(format!("the library lacks {prefix}{name}")))
    }

    /// Compiles, and returns what `getter` then gives. The error holds the compiler's log.
    pub fn compile(&self, source: &str, options: &[&str], getter: &str) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).map_err(|error| Error::Invalid(error.to_string()));
        let (source, options) = (text(source)?, options.iter().map(|it| text(it)).collect::<Result<Vec<_>>>()?);
        let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        // SAFETY: the signatures are those in both headers, the strings outlive the calls, and the program is destroyed
        // once.
        unsafe {
            let create = self.symbol::<Create>("CreateProgram")?;
            let (compile, destroy) =
                (self.symbol::<Compile>("CompileProgram")?, self.symbol::<Destroy>("DestroyProgram")?);
            let mut program = null_mut();
            self.check("CreateProgram", create(&mut program, source.as_ptr(), c"kernel".as_ptr(), 0, null(), null()))?;
            let result = match self.check("CompileProgram", compile(program, options.len() as c_int, options.as_ptr()))
            {
                Ok(()) => self.fetch(program, getter),
                Err(error) => {
                    let log = self.fetch(program, "GetProgramLog").unwrap_or_default();
                    Err(Error::Failed(format!("{error}: {}", String::from_utf8_lossy(&log).trim_matches('\0').trim())))
                }
            };
            destroy(&mut program);
            result
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(Error::Failed(format!("{}{call} failed with status {status}", self.1))) }
    }

    /// Calls a getter and its companion that tells the size.
    ///
    /// # Safety
    /// The program must be live.
    unsafe fn fetch(&self, program: Program, getter: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the signatures are those in both headers, and the buffer has the size that the compiler asked for.
        unsafe {
            let measure =
                self.symbol::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(&format!("{getter}Size"))?;
            self.check(getter, measure(program, &mut size))?;
            let mut bytes = vec![0; size];
            let get = self.symbol::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(getter)?;
            self.check(getter, get(program, bytes.as_mut_ptr())).map(|()| bytes)
        }
    }
}
