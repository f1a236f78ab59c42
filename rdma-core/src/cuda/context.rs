//! One GPU's primary context, which is also the one that frameworks use.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_void};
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
    // The driver names it, because formatting one that is newer than the bindings would crash.
    let [text, name]: [Option<Cow<'_, str>>; 2] =
        [sys::cuGetErrorString, sys::cuGetErrorName].map(|ask| {
            let mut text: *const c_char = ptr::null();
            // SAFETY: the driver is loaded, since it gave the result. It leaves null or a static string.
            unsafe {
                ask(result, &mut text);
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            }
        });
    let cause: String = match text.zip(name) {
        Some((text, name)) => format!("{text} ({name})"),
        None => format!("CUDA error {}", result as u32),
    };
    Err(Error::io(action, io::Error::other(cause)))
}

/// A call that older drivers lack, for which the bindings would panic.
///
/// # Safety
/// The driver's library must be there, and `F` must be the call's type.
pub(super) unsafe fn find_call<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller vouches for both, and the library is never unloaded.
    unsafe { sys::culib().get::<F>(name.as_bytes()).ok().map(|it| *it) }
}

impl Context {
    pub(super) fn open(ordinal: u32) -> Result<Self> {
        let action: String = format!("open GPU {ordinal}");
        // SAFETY: it only loads the driver's library, and looks for the latest call that we need.
        let lack: Option<&str> = unsafe {
            if !sys::is_culib_present() {
                Some("libcuda is not installed, so this machine has no NVIDIA GPU that works")
            } else if find_call::<*const c_void>("cuDevicePrimaryCtxRelease_v2").is_none() {
                Some("the driver is older than CUDA 11.0")
            } else {
                None
            }
        };
        if let Some(cause) = lack {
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
        // Else, while any thread captures a graph, our waits would fail at once and spoil that graph.
        let mut mode: sys::CUstreamCaptureMode =
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        let result: Result<T> = calls();
        // SAFETY: as above, and the context was pushed.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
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
