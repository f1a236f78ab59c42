//! One GPU's primary context, which is also the one that frameworks use.

use std::ffi::{CStr, c_char, c_int};
use std::{io, ptr};

use cudarc::driver::sys::{self, CUresult};

use crate::fork::Origin;
use crate::{Error, Result};

/// The first of CUDA's limits is the highest.
const HIGHEST_PRIORITY: c_int = -1000;

#[derive(Debug)]
pub(super) struct Context {
    pub(super) ordinal: c_int,
    pub(super) numa_node: Option<u32>,
    pub(super) origin: Origin,
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: a context can be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Completes "cannot `action`".
pub(super) fn check(action: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text: *const c_char = ptr::null();
    // SAFETY: the driver is loaded, since it gave the result. It leaves null or a static string.
    let text: Option<&CStr> = unsafe {
        sys::cuGetErrorString(result, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text))
    };
    let cause: String = format!(
        "{} ({result:?})",
        text.unwrap_or_default().to_string_lossy()
    );
    Err(Error::io(action, io::Error::other(cause)))
}

impl Context {
    pub(super) fn open(ordinal: u32) -> Result<Self> {
        let action: String = format!("open GPU {ordinal}");
        // SAFETY: it only loads the driver's library.
        if !unsafe { sys::is_culib_present() } {
            let cause: &str =
                "libcuda is not installed, so this machine has no NVIDIA GPU that works";
            return Err(Error::io(
                action,
                io::Error::new(io::ErrorKind::NotFound, cause),
            ));
        }
        let ordinal: c_int = ordinal.try_into().unwrap_or(c_int::MAX);
        let (mut device, mut raw, mut bus): (sys::CUdevice, sys::CUcontext, [u8; 32]) =
            (0, ptr::null_mut(), [0; 32]);
        // SAFETY: the library is there, and each pointer has room for its result.
        unsafe {
            check(&action, sys::cuInit(0))?;
            check(&action, sys::cuDeviceGet(&mut device, ordinal))?;
            check(
                &action,
                sys::cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 31, device),
            )?;
            check(&action, sys::cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        let bus: String = CStr::from_bytes_until_nul(&bus)
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let node: io::Result<String> =
            std::fs::read_to_string(format!("/sys/bus/pci/devices/{bus}/numa_node"));
        Ok(Self {
            ordinal,
            numa_node: node.ok().and_then(|text| text.trim().parse().ok()),
            origin: Origin::here(),
            device,
            raw,
        })
    }

    /// Runs `calls` with it current, and leaves the thread as it was.
    pub(super) fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.origin.check()?;
        // SAFETY: the context is retained.
        check("use the GPU's context", unsafe {
            sys::cuCtxPushCurrent_v2(self.raw)
        })?;
        let result: Result<T> = calls();
        // SAFETY: it was pushed above.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        result
    }

    /// Has `enqueue` fill a new stream, and waits for that. The stream waits for no other.
    pub(super) fn run(
        &self,
        action: &str,
        enqueue: impl FnOnce(sys::CUstream) -> CUresult,
    ) -> Result<()> {
        self.enter(|| {
            let stream: Stream = Stream::new()?;
            check(action, enqueue(stream.0)).and(stream.wait(action))
        })
    }
}

/// It is made, used and dropped while its context is current.
pub(super) struct Stream(pub(super) sys::CUstream);

impl Stream {
    pub(super) fn new() -> Result<Self> {
        let (mut raw, flags): (sys::CUstream, u32) = (
            ptr::null_mut(),
            sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
        );
        // SAFETY: the pointer has room for the result. The driver clamps the priority.
        let made: CUresult =
            unsafe { sys::cuStreamCreateWithPriority(&mut raw, flags, HIGHEST_PRIORITY) };
        check("create a CUDA stream", made).map(|()| Self(raw))
    }

    /// After a failure, the context runs nothing more.
    pub(super) fn wait(&self, action: &str) -> Result<()> {
        // SAFETY: the stream is live.
        check(action, unsafe { sys::cuStreamSynchronize(self.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and is not used again.
        unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: it was retained once.
            unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
        }
    }
}
