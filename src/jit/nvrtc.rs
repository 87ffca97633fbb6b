//! The few calls into NVRTC. cudarc's would go to the first library that the system's loader knows by
//! name, whichever kgen has chosen.

use std::error::Error as _;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::{fmt, mem, ptr};

use libloading::Library;
use rayon::ThreadPoolBuilder;

use crate::codegen::Source;
use crate::spec::Arch;

type Program = *mut c_void;
type Texts = *const *const c_char;
/// An `nvrtcResult`.
type Status = c_int;

const SUCCESS: Status = 0;

/// NVRTC recurses over unrolled code and expects the stack of a main thread, not rayon's 2 MiB.
pub fn threads() -> ThreadPoolBuilder {
    ThreadPoolBuilder::new().stack_size(64 << 20)
}

pub struct Nvrtc {
    /// Major and minor.
    pub version: (u32, u32),
    /// Or the name by which the loader found it.
    pub path: PathBuf,
    /// Compute capabilities, such as 120 for 12.0.
    capabilities: Vec<c_int>,
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    cubin: Getter,
    ptx: Getter,
    log: Getter,
}

/// The two calls that give one of a program's results.
struct Getter {
    size: unsafe extern "C" fn(Program, *mut usize) -> Status,
    bytes: unsafe extern "C" fn(Program, *mut u8) -> Status,
}

#[derive(Clone)]
pub struct Output {
    pub image: Vec<u8>,
    pub registers: usize,
    pub spilled_bytes: usize,
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let ((major, minor), path) = (self.version, self.path.display());
        write!(formatter, "NVRTC {major}.{minor} ({path})")
    }
}

impl Nvrtc {
    /// For the life of the process. NVRTC asks the loader for its `builtins` by name, which outside
    /// the loader's path works only if they are open already.
    pub(super) fn open(path: PathBuf, builtins: Option<PathBuf>) -> Result<Self, String> {
        type Ask = unsafe extern "C" fn(*mut c_int) -> Status;
        type AskTwo = unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status;
        // SAFETY: NVIDIA's libraries ask nothing of whoever loads them, and are never unloaded. The
        // types are those of nvrtc.h, and the list has room for as many numbers as were announced.
        let bind = || unsafe {
            let builtins = builtins.map(|it| Library::new(it)).transpose()?;
            let library = Library::new(&path)?;
            let getter = |name: &str| -> Result<Getter, libloading::Error> {
                Ok(Getter {
                    size: *library.get(format!("nvrtcGet{name}Size"))?,
                    bytes: *library.get(format!("nvrtcGet{name}"))?,
                })
            };
            let (mut major, mut minor, mut count) = (0, 0, 0);
            library.get::<AskTwo>("nvrtcVersion")?(&mut major, &mut minor);
            library.get::<Ask>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut capabilities = vec![0; count as usize];
            library.get::<Ask>("nvrtcGetSupportedArchs")?(capabilities.as_mut_ptr());
            let nvrtc = Self {
                version: (major as u32, minor as u32),
                path,
                capabilities,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                cubin: getter("CUBIN")?,
                ptx: getter("PTX")?,
                log: getter("ProgramLog")?,
            };
            mem::forget((builtins, library));
            Ok(nvrtc)
        };
        bind().map_err(|error: libloading::Error| error.source().unwrap_or(&error).to_string())
    }

    pub fn knows(&self, (major, minor): (u32, u32)) -> bool {
        self.capabilities.contains(&((10 * major + minor) as c_int))
    }

    /// Fails with NVRTC's log, as [`Self::ptx`] does.
    pub fn compile(&self, source: &Source, arch: &Arch) -> Result<Output, String> {
        match self.run(source, arch, &self.cubin)? {
            (image, _) if image.is_empty() => {
                Err("it gave no cubin; the architecture must be named sm_*".into())
            }
            (image, log) => Output::new(image, &log),
        }
    }

    pub fn ptx(&self, source: &Source, arch: &Arch) -> Result<String, String> {
        let (text, _) = self.run(source, arch, &self.ptx)?;
        Ok(String::from_utf8_lossy(&text).trim_end_matches('\0').into())
    }

    /// What `wanted` gets from the compiled program, and the log.
    fn run(
        &self,
        source: &Source,
        arch: &Arch,
        wanted: &Getter,
    ) -> Result<(Vec<u8>, String), String> {
        let terminated = |text: String| CString::new(text).map_err(|error| error.to_string());
        let (preamble, file) = (
            format!("{}\n", source.prelude),
            format!("{}.cu", source.name),
        );
        let text = terminated(format!("{preamble}{}", source.body))?;
        let name = terminated(file.clone())?;
        let options = options(self.version, arch).into_iter().map(terminated);
        let options = options.collect::<Result<Vec<_>, _>>()?;
        let pointers = Vec::from_iter(options.iter().map(|it| it.as_ptr()));

        let (mut program, none) = (ptr::null_mut(), ptr::null());
        // SAFETY: the strings outlive the program, which is used between its creation and its
        // destruction, by this thread alone.
        let (result, log) = unsafe {
            checked((self.create)(
                &mut program,
                text.as_ptr(),
                name.as_ptr(),
                0,
                none,
                none,
            ))?;
            let status = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr());
            let result = checked(status).and_then(|()| wanted.get(program));
            let log = self.log.get(program).unwrap_or_default();
            (self.destroy)(&mut program);
            (result, log)
        };

        let log = String::from_utf8_lossy(&log);
        let log = source.cite(log.trim_end_matches(['\0', '\n']), &file, &preamble);
        match result {
            Ok(bytes) => Ok((bytes, log)),
            Err(status) => Err(format!("{log}\n({status})")),
        }
    }
}

fn checked(status: Status) -> Result<(), String> {
    match status {
        SUCCESS => Ok(()),
        _ => Err(format!("nvrtcResult {status}")),
    }
}

impl Getter {
    /// # Safety
    /// `program` must be live, and of this library.
    unsafe fn get(&self, program: Program) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: NVRTC writes as many bytes as it announced.
        unsafe {
            checked((self.size)(program, &mut size))?;
            let mut bytes = vec![0; size];
            if size > 0 {
                checked((self.bytes)(program, bytes.as_mut_ptr()))?;
            }
            Ok(bytes)
        }
    }
}

/// For the NVRTC of this `version`.
pub fn options(version: (u32, u32), arch: &Arch) -> Vec<String> {
    let mut options = vec![format!("--gpu-architecture={}", arch.name)];
    options.extend(["-std=c++17", "--fmad=false", "--ptxas-options=-v"].map(String::from));
    // Without this, NVRTC takes a generic lambda for a host function.
    options.push("--device-as-default-execution-space".into());
    if version >= (12, 4) {
        options.push("--minimal".into());
    }
    // A hit in the driver's own cache would skip ptxas, and with it the count of registers.
    if version >= (12, 9) {
        options.push("--no-cache".into());
    }
    options
}

impl Output {
    /// Reads ptxas's report, which has phrases such as `Used 40 registers` for each function.
    fn new(image: Vec<u8>, log: &str) -> Result<Self, String> {
        let largest = |unit: &str| -> Result<usize, String> {
            log.match_indices(unit)
                .filter_map(|(at, _)| log[..at].split_whitespace().next_back()?.parse().ok())
                .max()
                .ok_or_else(|| format!("ptxas reported no kernel's{unit}\n{log}"))
        };
        let registers = largest(" registers")?;
        // Spilled registers lie in the stack frame, so the two counts overlap.
        let spilled_bytes = largest(" bytes stack frame")?.max(largest(" bytes spill stores")?);
        Ok(Self {
            image,
            registers,
            spilled_bytes,
        })
    }
}
