//! A provider made of spies, in every shape that an inline verb tells apart.

use std::any::type_name;
use std::cell::{RefCell, UnsafeCell};
use std::mem::offset_of;
use std::ptr;

use rdma_sys_gen::*;

use crate::spy::{CALLS, Call, NUMBER, POINTER, Spied};

const SLOT_WORDS: usize = 128;
const SLOTS: usize = 32;

/// Which extended operations the provider has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    Complete,
    NotExtended,
    NullOperations,
    /// An older one, whose structure lacks this many bytes at its front.
    Shorter(usize),
}

impl Provider {
    pub fn all() -> Vec<Self> {
        let cuts = (1..=offset_of!(verbs_context, sz)).filter(|cut| cut % size_of::<usize>() == 0);
        let others = [Self::Complete, Self::NotExtended, Self::NullOperations];
        others.into_iter().chain(cuts.map(Self::Shorter)).collect()
    }
}

/// One zeroed object of each type that is asked for, at an address that stays the same.
pub struct Rig {
    memory: Box<UnsafeCell<[[u64; SLOT_WORDS]; SLOTS]>>,
    types: RefCell<Vec<&'static str>>,
}

/// All that a call did.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    result: u64,
    errno: i32,
    calls: Vec<Call>,
    /// The position and new value of each word that changed.
    writes: Vec<(usize, u64)>,
}

impl Rig {
    pub fn new() -> Self {
        Self {
            memory: Box::new(UnsafeCell::new([[0; SLOT_WORDS]; SLOTS])),
            types: RefCell::default(),
        }
    }

    pub fn object<T>(&self) -> *mut T {
        if type_name::<T>() == type_name::<ibv_context>() {
            return self
                .object::<verbs_context>()
                .wrapping_byte_add(offset_of!(verbs_context, context))
                .cast();
        }
        let mut types = self.types.borrow_mut();
        let slot = types
            .iter()
            .position(|name| *name == type_name::<T>())
            .unwrap_or_else(|| {
                types.push(type_name::<T>());
                types.len() - 1
            });
        assert!(slot < SLOTS && size_of::<T>() <= SLOT_WORDS * 8);
        self.memory
            .get()
            .cast::<u64>()
            .wrapping_add(slot * SLOT_WORDS)
            .cast()
    }

    /// Runs `call` on fresh objects. An odd `case` makes spies fail to create things.
    pub fn observe(&self, provider: Provider, case: usize, call: impl Fn(&Self) -> u64) -> Outcome {
        let answers = [
            0,
            libc::EOPNOTSUPP as u64,
            libc::ENOSYS as u64,
            0x0102_0304_0506_0708,
        ];
        NUMBER.set(answers[case % answers.len()]);
        POINTER.set(if case % 2 == 1 {
            ptr::null_mut()
        } else {
            self.object::<ibv_wq>().cast()
        });
        // SAFETY: nothing else refers to the memory, zero is valid for C's types, and this
        // thread's `errno` is always writable.
        unsafe {
            self.memory.get().write_bytes(0, 1);
            self.link_objects(provider);
            self.vary_arguments(case);
            let before = self.words();
            *libc::__errno_location() = 0;
            let result = call(self);
            let errno = *libc::__errno_location();
            let after = self.words().into_iter().enumerate();
            let writes = after
                .filter(|&(index, word)| before[index] != word)
                .collect();
            Outcome {
                result,
                errno,
                calls: CALLS.take(),
                writes,
            }
        }
    }

    unsafe fn words(&self) -> Vec<u64> {
        // SAFETY: the caller holds no reference to an object.
        unsafe { (*self.memory.get()).as_flattened().to_vec() }
    }

    unsafe fn link_objects(&self, provider: Provider) {
        // SAFETY: each object is zeroed, and has a slot of its own.
        unsafe {
            let whole = &mut *self.object::<verbs_context>();
            whole.sz = size_of::<verbs_context>();
            whole.context.abi_compat = ptr::without_provenance_mut(usize::MAX);
            whole.context.ops.install_spies();
            if provider != Provider::NullOperations {
                whole.install_spies();
            }
            match provider {
                Provider::NotExtended => whole.context.abi_compat = ptr::null_mut(),
                Provider::Shorter(cut) => whole.sz -= cut,
                Provider::Complete | Provider::NullOperations => {}
            }
            (*self.object::<ibv_qp_ex>()).install_spies();
            (*self.object::<ibv_cq_ex>()).install_spies();
            (*self.object::<ibv_dm>()).install_spies();
            (*self.object::<ibv_wq>()).install_spies();
            macro_rules! in_context {
                ($($ty:ty),*) => { $((*self.object::<$ty>()).context = self.object();)* };
            }
            in_context!(
                ibv_pd, ibv_mw, ibv_dm, ibv_td, ibv_xrcd, ibv_cq, ibv_qp, ibv_srq, ibv_wq
            );
            in_context!(ibv_rwq_ind_table, ibv_flow, ibv_flow_action, ibv_counters);
        }
    }

    /// Walks through the branches of the verbs that look inside their arguments.
    unsafe fn vary_arguments(&self, case: usize) {
        let bit = |number: usize| case >> number & 1 == 1;
        // SAFETY: each object is zeroed, and has a slot of its own.
        unsafe {
            let window = &mut *self.object::<ibv_mw>();
            window.type_ = if bit(0) { IBV_MW_TYPE_2 } else { IBV_MW_TYPE_1 };
            window.pd = self.object();
            let range = &mut (*self.object::<ibv_mw_bind>()).bind_info;
            (range.addr, range.length) = (bit(1).into(), bit(2).into());
            if bit(3) {
                range.mr = self.object();
                (*range.mr).pd = if bit(1) { ptr::null_mut() } else { window.pd };
            }
            let srq = &mut *self.object::<ibv_srq_init_attr_ex>();
            (srq.comp_mask, srq.srq_type, srq.pd) = (case as u32 % 8, bit(3).into(), window.pd);
            let qp = &mut *self.object::<ibv_qp_init_attr_ex>();
            (qp.comp_mask, qp.pd) = (case as u32, window.pd);
            (*self.object::<ibv_wq_init_attr>()).wq_context = window.pd.cast();
            (*self.object::<ibv_wq>()).events_completed = 1;
            (*self.object::<ibv_device_attr_ex>()).comp_mask = 1;
        }
    }
}

/// How many cases [`Rig::observe`] tells apart.
pub const CASES: usize = 16;
