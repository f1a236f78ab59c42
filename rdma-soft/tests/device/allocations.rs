//! The data path allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys_gen::*;

use crate::child::alone;
use crate::rig::*;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The test harness has the first thread, and allocates on it while a test runs.
fn is_counted() -> bool {
    rustix::thread::gettid() != rustix::process::getpid()
}

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(is_counted().into(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn neither_the_program_nor_the_agent_allocates_in_the_steady_state() {
    alone(|| {
        let (a, b) = pair(Options {
            bytes: 40_000,
            ..Options::default()
        });
        let round = || {
            for (from, to) in [(&a, &b), (&b, &a)] {
                to.receive(0, &[to.sge(0, 32)]);
                to.arm(false);
                assert_eq!(
                    from.run(request(IBV_WR_SEND, 0), &[from.sge(0, 32)]),
                    IBV_WC_SUCCESS
                );
                to.await_event();
                to.next();
                for opcode in [IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE] {
                    assert_eq!(
                        from.run(
                            one_sided(opcode, to.address(0), to.key()),
                            &[from.sge(0, 40_000)]
                        ),
                        IBV_WC_SUCCESS
                    );
                }
            }
        };
        round();
        let before = ALLOCATIONS.load(Relaxed);
        (0..100).for_each(|_| round());
        assert!(is_counted() && before > 0);
        assert_eq!(ALLOCATIONS.load(Relaxed), before);
    });
}
