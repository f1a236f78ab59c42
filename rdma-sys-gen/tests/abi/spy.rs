//! Functions of any signature that record their calls.

use std::cell::{Cell, RefCell};

use rdma_sys_gen::*;

/// Which operation was called, and its arguments.
pub type Call = (String, Vec<u64>);

thread_local! {
    pub static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
    /// What spies return as a number.
    pub static NUMBER: Cell<u64> = const { Cell::new(0) };
    /// What spies return as a pointer.
    pub static POINTER: Cell<*mut u8> = const { Cell::new(std::ptr::null_mut()) };
}

/// An argument or result.
pub trait Value: Copy {
    fn word(self) -> u64;
    fn answer() -> Self;
}

macro_rules! numbers {
    ($($ty:ty),*) => {$(
        impl Value for $ty {
            fn word(self) -> u64 { self as u64 }
            fn answer() -> Self { NUMBER.get() as Self }
        }
    )*};
}
numbers!(u8, u16, u32, u64, usize, i32, isize);

impl Value for () {
    fn word(self) -> u64 {
        0
    }
    fn answer() {}
}

impl<T> Value for *mut T {
    fn word(self) -> u64 {
        self.addr() as u64
    }
    fn answer() -> Self {
        POINTER.get().cast()
    }
}

impl<T> Value for *const T {
    fn word(self) -> u64 {
        self.addr() as u64
    }
    fn answer() -> Self {
        POINTER.get().cast()
    }
}

fn record<R: Value>(operation: String, arguments: Vec<u64>) -> R {
    CALLS.with_borrow_mut(|calls| calls.push((operation, arguments)));
    R::answer()
}

/// A function pointer for which there is a spy, told apart by its `Owner` and `INDEX` there.
trait Operation {
    fn spy<Owner, const INDEX: usize>() -> Self;
}

macro_rules! operations {
    ($(($($argument:ident: $ty:ident),*))*) => {$(
        impl<R: Value, $($ty: Value),*> Operation for unsafe extern "C" fn($($ty),*) -> R {
            fn spy<Owner, const INDEX: usize>() -> Self {
                extern "C" fn spy<Owner, const INDEX: usize, R: Value, $($ty: Value),*>($($argument: $ty),*) -> R {
                    let operation = format!("operation {INDEX} of {}", std::any::type_name::<Owner>());
                    record(operation, vec![$($argument.word()),*])
                }
                spy::<Owner, INDEX, R, $($ty),*>
            }
        }
    )*};
}
operations! {
    () (a: A) (a: A, b: B) (a: A, b: B, c: C) (a: A, b: B, c: C, d: D) (a: A, b: B, c: C, d: D, e: E)
}

/// A structure that holds operations.
pub trait Spied {
    fn install_spies(&mut self);
}

macro_rules! spies {
    ($owner:ident: $($operation:ident = $index:literal),*) => {
        impl Spied for $owner {
            fn install_spies(&mut self) {
                $(self.$operation = Some(Operation::spy::<Self, $index>());)*
            }
        }
    };
}
include!(concat!(env!("OUT_DIR"), "/spies.rs"));

/// Defines the symbols that inline functions call, for C to link and for a table to hold.
macro_rules! symbols {
    ($($name:ident($($argument:ident: $ty:ty),*) -> $ret:ty;)*) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: $ty),*) -> $ret {
                record(stringify!($name).into(), vec![$($argument.word()),*])
            }
        )*

        pub static TABLE: Verbs = {
            let mut table = Verbs::EMPTY;
            $(table.$name = Some($name);)*
            table
        };
    };
}

type Bytes = *mut std::ffi::c_void;

symbols! {
    ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> i32;
    ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut _compat_ibv_port_attr) -> i32;
    _ibv_query_gid_ex(context: *mut ibv_context, port: u32, index: u32, entry: *mut ibv_gid_entry, flags: u32, size: usize) -> i32;
    _ibv_query_gid_table(context: *mut ibv_context, entries: *mut ibv_gid_entry, count: usize, flags: u32, size: usize) -> isize;
    ibv_reg_mr(pd: *mut ibv_pd, start: Bytes, length: usize, access: i32) -> *mut ibv_mr;
    ibv_reg_mr_iova(pd: *mut ibv_pd, start: Bytes, length: usize, iova: u64, access: i32) -> *mut ibv_mr;
    ibv_reg_mr_iova2(pd: *mut ibv_pd, start: Bytes, length: usize, iova: u64, access: u32) -> *mut ibv_mr;
    ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq;
}
