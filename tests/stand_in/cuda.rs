//! A stand-in for `libcuda.so`, with one GPU, which does its work as late as it may.
//!
//! A stream runs nothing until it is waited for. The CPU cannot touch the GPU's addresses, and a copy outside
//! any allocation aborts. An event is the address of a word, and has happened once that is 1.
//! `CUDA_STAND_IN=dma-buf` lets it export memory, and `peer-memory` lets the kernel pin it.

#![allow(unsafe_code, non_snake_case, reason = "it is a C library")]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mm::{MprotectFlags, mprotect};

const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const INVALID_DEVICE: c_int = 101;
const NOT_READY: c_int = 600;
const LAUNCH_FAILED: c_int = 719;
const NOT_SUPPORTED: c_int = 801;
const CAPTURE_UNSUPPORTED: c_int = 900;
/// An error of a later driver, which the bindings do not know.
const LATER_ERROR: c_int = 950;
const MEMORY_TYPE: c_int = 2;
const GLOBAL_CAPTURE: c_int = 0;

struct Allocation {
    file: File,
    bytes: MmapRaw,
    /// For the GPU's memory, the addresses that stand for it.
    addresses: Option<MmapRaw>,
}

type Stream = Mutex<Vec<Box<dyn FnOnce() + Send>>>;

static ALLOCATIONS: Mutex<BTreeMap<u64, Allocation>> = Mutex::new(BTreeMap::new());

/// For tests: how many kernels have been launched, how late a stream runs, and how many launches are to fail.
#[unsafe(no_mangle)]
static STAND_IN_LAUNCHES: AtomicU64 = AtomicU64::new(0);
#[unsafe(no_mangle)]
static STAND_IN_DELAY_MICROSECONDS: AtomicU64 = AtomicU64::new(100);
#[unsafe(no_mangle)]
static STAND_IN_FAILURES: AtomicU64 = AtomicU64::new(0);
/// How many loads of a module are to fail, and whether some other thread is capturing a graph.
#[unsafe(no_mangle)]
static STAND_IN_LOAD_FAILURES: AtomicU64 = AtomicU64::new(0);
#[unsafe(no_mangle)]
static STAND_IN_CAPTURES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static CONTEXTS: Cell<u32> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<c_int> = const { Cell::new(GLOBAL_CAPTURE) };
}

fn has(mode: &str) -> bool {
    std::env::var("CUDA_STAND_IN").is_ok_and(|it| it == mode)
}

fn is_to_fail(left: &AtomicU64) -> bool {
    (left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))).is_ok()
}

fn breaks_a_capture(call: &str) -> bool {
    let kinds = ["Alloc", "Free", "Query", "Synchronize"];
    STAND_IN_CAPTURES.load(SeqCst) > 0
        && CAPTURE_MODE.get() == GLOBAL_CAPTURE
        && kinds.iter().any(|kind| call.contains(kind))
}

fn allocate(length: usize, is_gpus: bool) -> u64 {
    let file =
        File::from(memfd_create("gpu", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap());
    file.set_len(length as u64).unwrap();
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    let map = || MmapOptions::new().map_raw(&file).unwrap();
    let (bytes, addresses) = (map(), is_gpus.then(map));
    let start = addresses.as_ref().unwrap_or(&bytes).as_mut_ptr();
    // SAFETY: both mappings are new. Fresh memory of a driver is not zeroed.
    unsafe {
        bytes.as_mut_ptr().write_bytes(0xcd, length);
        if is_gpus && !has("peer-memory") {
            mprotect(start.cast(), length, MprotectFlags::empty()).unwrap();
        }
    }
    let start = start.expose_provenance() as u64;
    ALLOCATIONS.lock().unwrap().insert(
        start,
        Allocation {
            file,
            bytes,
            addresses,
        },
    );
    start
}

/// Where the bytes really are, and whether they are the GPU's.
fn find(address: u64, length: usize) -> Option<(*mut u8, bool)> {
    let all = ALLOCATIONS.lock().unwrap();
    let (start, allocation) = all.range(..=address).next_back()?;
    let offset = (address - start) as usize;
    let place = allocation.bytes.as_mut_ptr().wrapping_add(offset);
    (offset + length <= allocation.bytes.len()).then_some((place, allocation.addresses.is_some()))
}

fn reach(address: u64, length: usize) -> *mut u8 {
    find(address, length)
        .expect("the GPU has touched memory that is not allocated")
        .0
}

fn enqueue(stream: &Stream, work: impl FnOnce() + Send + 'static) -> c_int {
    stream.lock().unwrap().push(Box::new(work));
    0
}

fn give<T>(place: &mut T, value: T) -> c_int {
    *place = value;
    0
}

/// The arguments after the last that a call looks at are left out.
macro_rules! calls {
    ($needs_context:literal: $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> c_int {
            assert!(!$needs_context || CONTEXTS.get() > 0, "{} needs a context", stringify!($name));
            if breaks_a_capture(stringify!($name)) {
                return CAPTURE_UNSUPPORTED;
            }
            $body
        }
    )*};
}

calls! { false:
    fn cuInit() { 0 }
    fn cuGetErrorString(_error: c_int, text: &mut *const c_char) { give(text, c"the stand-in refuses".as_ptr()) }
    fn cuGetErrorName(error: c_int, text: &mut *const c_char) {
        let name = match error {
            OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
            INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
            LAUNCH_FAILED => c"CUDA_ERROR_LAUNCH_FAILED",
            LATER_ERROR => c"CUDA_ERROR_OF_A_LATER_DRIVER",
            _ => return INVALID_VALUE,
        };
        give(text, name.as_ptr())
    }
    fn cuThreadExchangeStreamCaptureMode(mode: &mut c_int) { *mode = CAPTURE_MODE.replace(*mode); 0 }
    fn cuDeviceGet(_device: usize, ordinal: c_int) { if ordinal == 0 { 0 } else { INVALID_DEVICE } }
    fn cuDeviceGetPCIBusId() { 0 }
    fn cuDevicePrimaryCtxRetain() { 0 }
    fn cuDevicePrimaryCtxRelease_v2() { 0 }
    fn cuCtxPushCurrent_v2() { CONTEXTS.set(CONTEXTS.get() + 1); 0 }
}

calls! { true:
    fn cuCtxPopCurrent_v2() { CONTEXTS.set(CONTEXTS.get() - 1); 0 }
    fn cuModuleLoadData() { if is_to_fail(&STAND_IN_LOAD_FAILURES) { OUT_OF_MEMORY } else { 0 } }
    fn cuModuleGetFunction() { 0 }
    fn cuModuleUnload() { 0 }
    fn cuPointerSetAttribute() { 0 }
    fn cuEventQuery(event: &AtomicU32) { [NOT_READY, 0, LAUNCH_FAILED, LATER_ERROR][event.load(SeqCst) as usize] }

    fn cuMemAlloc_v2(start: &mut u64, length: usize) {
        if length > 4 << 30 { OUT_OF_MEMORY } else { give(start, allocate(length, true)) }
    }
    fn cuMemHostAlloc(start: &mut u64, length: usize) { give(start, allocate(length, false)) }
    fn cuMemFree_v2(start: u64) { ALLOCATIONS.lock().unwrap().remove(&start).map(|_| 0).unwrap() }
    fn cuMemFreeHost(start: u64) { cuMemFree_v2(start) }
    fn cuPointerGetAttribute(value: &mut c_int, attribute: c_int, address: u64) {
        let Some((_, is_gpus)) = find(address, 1) else { return INVALID_VALUE };
        give(value, if attribute == MEMORY_TYPE { 1 + c_int::from(is_gpus) } else { 0 })
    }
    fn cuMemGetHandleForAddressRange(handle: &mut c_int, start: u64, length: usize) {
        match ALLOCATIONS.lock().unwrap().get(&start).filter(|_| has("dma-buf") && length.is_multiple_of(4096)) {
            Some(allocation) => give(handle, allocation.file.try_clone().unwrap().into_raw_fd()),
            None => NOT_SUPPORTED,
        }
    }

    fn cuStreamCreateWithPriority(stream: &mut *mut Stream) { give(stream, Box::into_raw(Box::default())) }
    fn cuStreamDestroy_v2(stream: Box<Stream>) { assert!(stream.lock().unwrap().is_empty()); 0 }
    fn cuStreamSynchronize(stream: &Stream) {
        std::thread::sleep(Duration::from_micros(STAND_IN_DELAY_MICROSECONDS.load(SeqCst)));
        stream.lock().unwrap().drain(..).for_each(|work| work());
        0
    }

    fn cuMemsetD8Async(start: u64, byte: u8, length: usize, stream: &Stream) {
        // SAFETY: `reach` checks the range.
        enqueue(stream, move || unsafe { reach(start, length).write_bytes(byte, length) })
    }
    fn cuMemcpyHtoDAsync_v2(target: u64, source: usize, length: usize, stream: &Stream) {
        // SAFETY: as above, and the caller keeps its own range until it has waited.
        enqueue(stream, move || unsafe { reach(target, length).copy_from(source as *const u8, length) })
    }
    fn cuMemcpyDtoHAsync_v2(target: usize, source: u64, length: usize, stream: &Stream) {
        // SAFETY: as above.
        enqueue(stream, move || unsafe { reach(source, length).copy_to(target as *mut u8, length) })
    }
    fn cuLaunchKernel(
        _kernel: usize, columns: u32, _rows: u32, _layers: u32, _x: u32, _y: u32, _z: u32, _shared: u32,
        stream: &Stream, parameters: &&[[u64; 3]; 64]
    ) {
        if is_to_fail(&STAND_IN_FAILURES) {
            return LAUNCH_FAILED;
        }
        STAND_IN_LAUNCHES.fetch_add(1, SeqCst);
        let spans = parameters[..columns as usize].to_vec();
        enqueue(stream, move || {
            for [target, source, length] in spans {
                // SAFETY: `reach` checks both ranges.
                unsafe { reach(target, length as usize).copy_from(reach(source, length as usize), length as usize) };
            }
        })
    }
}
