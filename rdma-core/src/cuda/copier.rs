//! The thread that copies between a GPU and pinned host memory, and watches events, so that no engine
//! waits for the driver.

use std::ffi::{CStr, c_void};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;
use std::{io, ptr};

use cudarc::driver::sys;

use super::context::{Context, Stream, check};
use super::{Gpu, Owner, RawEvent};
use crate::conn::{Pending, Task};
use crate::{Error, Result};

/// As many as the kernel's parameter holds.
pub const MAX_SPANS: usize = 64;

const KERNEL: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("copy.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the kernel's text has a zero byte"),
    };
const THREADS: u32 = 256;
/// What a block copies in one step.
const BLOCK_BYTES: u64 = THREADS as u64 * 16;
const EVENT_INTERVAL: Duration = Duration::from_micros(50);

/// As the kernel takes it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Span {
    /// The address that it goes to.
    pub target: u64,
    /// The address that it comes from.
    pub source: u64,
    /// Its bytes.
    pub length: u64,
}

/// Zeroed host memory that a GPU's kernels reach at the same address.
#[derive(Debug)]
pub struct Pinned {
    context: Arc<Context>,
    /// It is exposed.
    address: usize,
}

pub(super) enum Job {
    Copy(
        Vec<Span>,
        #[allow(dead_code, reason = "it keeps the memory")] Owner,
    ),
    Watch(Arc<RawEvent>),
}

/// Its thread starts with the first job, and ends after this is dropped.
#[derive(Debug)]
pub(super) struct Copier {
    context: Arc<Context>,
    jobs: OnceLock<io::Result<Sender<(Job, Task)>>>,
}

/// It is made, used and dropped while its context is current.
struct Kernel {
    module: sys::CUmodule,
    function: sys::CUfunction,
    stream: Stream,
}

impl Pinned {
    /// # Errors
    /// The driver cannot pin that much.
    pub fn new(gpu: &Gpu, length: usize) -> Result<Self> {
        let (mut start, flags): (*mut c_void, u32) = (
            ptr::null_mut(),
            sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP,
        );
        // SAFETY: the pointer has room for the result, which then has `length` bytes.
        gpu.context.enter(|| unsafe {
            check(
                "pin host memory for the GPU",
                sys::cuMemHostAlloc(&mut start, length, flags),
            )?;
            start.write_bytes(0, length);
            Ok(())
        })?;
        Ok(Self {
            context: gpu.context.clone(),
            address: start.expose_provenance(),
        })
    }

    /// That of its first byte.
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Copier {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            jobs: OnceLock::new(),
        }
    }

    pub(super) fn submit(&self, job: Job, waker: Waker) -> Pending {
        let (pending, task) = Pending::new(waker);
        let start = || {
            let ((sender, jobs), context) = (mpsc::channel(), self.context.clone());
            crate::fork::spawn("rdma-gpu", move || serve(&context, &jobs)).map(|_| sender)
        };
        match self
            .context
            .origin
            .check()
            .map(|()| self.jobs.get_or_init(start))
        {
            Ok(Ok(jobs)) => drop(jobs.send((job, task))),
            Ok(Err(error)) => task.end(Err(format!("its thread cannot start: {error}"))),
            Err(error) => task.end(Err(error.to_string())),
        }
        pending
    }
}

/// Launches all the copies that have queued up, and then waits for them together.
fn serve(context: &Context, jobs: &Receiver<(Job, Task)>) {
    let served: Result<()> = context.enter(|| {
        let mut kernel: Option<Kernel> = None;
        let mut watched: Vec<(Arc<RawEvent>, Task)> = Vec::new();
        loop {
            let first = match jobs.recv_timeout(if watched.is_empty() {
                Duration::MAX
            } else {
                EVENT_INTERVAL
            }) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                received => received.ok(),
            };
            // No job is dropped until all copies have ended: its owner may want an engine that waits for one.
            let batch: Vec<(Job, Task)> = first.into_iter().chain(jobs.try_iter()).collect();
            let mut launched: Vec<&Task> = Vec::new();
            for (job, task) in &batch {
                if let Job::Copy(spans, _) = job
                    && task.begin()
                {
                    match Kernel::loaded(&mut kernel).and_then(|kernel| kernel.launch(spans)) {
                        Ok(()) => launched.push(task),
                        Err(error) => task.end(Err(error.to_string())),
                    }
                }
            }
            if let (Some(kernel), false) = (&kernel, launched.is_empty()) {
                let outcome: Result<(), String> = kernel
                    .stream
                    .wait("copy on the GPU")
                    .map_err(|error| error.to_string());
                launched.iter().for_each(|task| task.end(outcome.clone()));
            }
            for (job, task) in batch {
                if let Job::Watch(event) = job {
                    watched.push((event, task));
                }
            }
            watched.retain(|(event, task)| {
                match event.has_happened() {
                    Ok(false) => return task.is_wanted(),
                    outcome => task.end(outcome.map(drop).map_err(|error| error.to_string())),
                }
                false
            });
        }
    });
    if let Err(error) = served {
        jobs.iter()
            .for_each(|(_, task)| task.end(Err(error.to_string())));
    }
}

impl Kernel {
    /// A failure is not kept, because a GPU that is full now may have room later.
    fn loaded(kernel: &mut Option<Self>) -> Result<&Self> {
        match kernel {
            Some(kernel) => Ok(kernel),
            None => Ok(kernel.insert(Self::load()?)),
        }
    }

    fn load() -> Result<Self> {
        const ACTION: &str = "load the kernel that copies pages";
        let (stream, mut module): (Stream, sys::CUmodule) = (Stream::new()?, ptr::null_mut());
        // SAFETY: both texts end with a zero, and each pointer has room for its result.
        unsafe {
            check(
                ACTION,
                sys::cuModuleLoadData(&mut module, KERNEL.as_ptr().cast()),
            )?;
            let mut kernel: Self = Self {
                module,
                function: ptr::null_mut(),
                stream,
            };
            check(
                ACTION,
                sys::cuModuleGetFunction(&mut kernel.function, module, c"copy_spans".as_ptr()),
            )
            .map(|()| kernel)
        }
    }

    fn launch(&self, spans: &[Span]) -> Result<()> {
        let mut list: [Span; MAX_SPANS] = [Span::default(); MAX_SPANS];
        let room: &mut [Span] = list
            .get_mut(..spans.len())
            .ok_or_else(|| Error::InvalidInput("too many spans".into()))?;
        room.copy_from_slice(spans);
        let longest: u64 = spans.iter().map(|span| span.length).max().unwrap_or(0);
        let (columns, rows): (u32, u32) = (
            spans.len() as u32,
            longest.div_ceil(BLOCK_BYTES).clamp(1, 64) as u32,
        );
        let mut parameters: [*mut c_void; 1] = [list.as_mut_ptr().cast()];
        // SAFETY: the kernel takes one list of that size, which the call copies. `Gpu::copy` vouches for the
        // spans, and their job lives until the stream has been waited for.
        check("launch a copy on the GPU", unsafe {
            sys::cuLaunchKernel(
                self.function,
                columns,
                rows,
                1,
                THREADS,
                1,
                1,
                0,
                self.stream.0,
                parameters.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // The channel's lock may have been held at the fork.
        if self.context.origin.is_inherited() {
            std::mem::forget(self.jobs.take());
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the module is live, and none of its launches is unfinished.
        unsafe { sys::cuModuleUnload(self.module) };
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start: *mut c_void = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: we have allocated it, and every use holds it.
        let _leaks = self
            .context
            .enter(|| check("free pinned memory", unsafe { sys::cuMemFreeHost(start) }));
    }
}
