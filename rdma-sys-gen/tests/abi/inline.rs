//! Runs each inline function of the headers beside its Rust version.

use std::ffi::c_void;
use std::mem::transmute;
use std::ptr;

use rdma_sys_gen::cm::*;
use rdma_sys_gen::*;

use crate::rig::{CASES, Provider, Rig};
use crate::spy::{TABLE, Value};

type CFunction = unsafe extern "C" fn();

/// A type of which the rig can supply an argument.
trait Argument {
    fn at(position: u64, rig: &Rig) -> Self;
}

macro_rules! numbers {
    ($($ty:ty),*) => {$(
        impl Argument for $ty {
            fn at(position: u64, _: &Rig) -> Self {
                (0x8182_8384_8586_8788 + position * 0x1010_1010_1010_1010) as Self
            }
        }
    )*};
}
numbers!(u16, u32, u64, usize, i32);

impl<T> Argument for *mut T {
    fn at(_: u64, rig: &Rig) -> Self {
        rig.object()
    }
}

impl<T> Argument for *const T {
    fn at(_: u64, rig: &Rig) -> Self {
        rig.object()
    }
}

fn assert_agree(name: &str, ours: impl Fn(&Rig) -> u64, theirs: impl Fn(&Rig) -> u64) {
    let rig = Rig::new();
    // C calls this one without looking whether the provider has it.
    let unchecked = name == "ibv_close_xrcd";
    for provider in Provider::all()
        .into_iter()
        .filter(|&provider| !unchecked || provider == Provider::Complete)
    {
        for case in 0..CASES {
            assert_eq!(
                rig.observe(provider, case, &ours),
                rig.observe(provider, case, &theirs),
                "{name} in Rust (left) and C (right), provider {provider:?}, case {case}"
            );
        }
    }
}

/// A function that has the signature of its C namesake.
trait Twin {
    fn compare(self, name: &str, theirs: CFunction);
}

macro_rules! twins {
    ($(($($position:literal $ty:ident),*))*) => {$(
        impl<R: Value, $($ty: Argument),*> Twin for unsafe fn($($ty),*) -> R {
            fn compare(self, name: &str, theirs: CFunction) {
                // SAFETY: the signatures are the same, and the rig's objects are all that spies need.
                unsafe {
                    let theirs = transmute::<CFunction, unsafe extern "C" fn($($ty),*) -> R>(theirs);
                    assert_agree(
                        name,
                        |rig| self($($ty::at($position, rig)),*).word(),
                        |rig| theirs($($ty::at($position, rig)),*).word(),
                    );
                }
            }
        }
    )*};
}
twins! { (0 A) (0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D) (0 A, 1 B, 2 C, 3 D, 4 E) }

/// Calls a C function with the types of the arguments given.
macro_rules! in_c {
    ($function:ident($($argument:expr => $ty:ty),*) -> $ret:ty) => {
        transmute::<CFunction, unsafe extern "C" fn($($ty),*) -> $ret>($function)($($argument),*)
    };
}

/// Compares a method of `Verbs` with a C function. `$rig` names the rig in both calls.
macro_rules! method {
    ($rig:ident, $method:ident $arguments:tt, $($theirs:tt)*) => {
        // SAFETY: the types are those of the header, and the rig's objects are all that spies need.
        unsafe {
            assert_agree(
                stringify!($method),
                |$rig| TABLE.$method $arguments.unwrap().word(),
                |$rig| in_c!($($theirs)*).word(),
            )
        }
    };
}

/// No access, plain access, and the two ends of the optional range.
const ACCESS: [u32; 5] = [0, 7, 1 << 20, 1 << 29, 1 << 30];

/// A function of the headers that has no Rust version fails to compile here.
macro_rules! compare {
    (___ibv_query_port $c:ident $_:tt) => {
        method!(rig, query_port(rig.object(), 3, &mut *rig.object()),
            $c(rig.object() => *mut ibv_context, 3 => u8, rig.object() => *mut ibv_port_attr) -> i32)
    };
    (ibv_query_gid_ex $c:ident $_:tt) => {
        method!(rig, query_gid_ex(rig.object(), 3, 4, &mut *rig.object()),
            $c(rig.object() => *mut ibv_context, 3 => u32, 4 => u32, rig.object() => *mut ibv_gid_entry, 0 => u32) -> i32)
    };
    (ibv_query_gid_table $c:ident $_:tt) => {
        method!(rig, query_gid_table(rig.object(), &mut *rig.object::<[_; 3]>()),
            $c(rig.object() => *mut ibv_context, rig.object() => *mut [ibv_gid_entry; 3], 3 => usize, 0 => u32) -> isize)
    };
    (ibv_query_device_ex $c:ident $_:tt) => {
        method!(rig, query_device_ex(rig.object(), &mut *rig.object()),
            $c(rig.object() => *mut ibv_context, ptr::null() => *const c_void, rig.object() => *mut ibv_device_attr_ex) -> i32)
    };
    (ibv_create_qp_ex $c:ident $_:tt) => {
        method!(rig, create_qp_ex(rig.object(), rig.object()),
            $c(rig.object() => *mut ibv_context, rig.object() => *mut ibv_qp_init_attr_ex) -> *mut ibv_qp)
    };
    (ibv_create_srq_ex $c:ident $_:tt) => {
        method!(rig, create_srq_ex(rig.object(), rig.object()),
            $c(rig.object() => *mut ibv_context, rig.object() => *mut ibv_srq_init_attr_ex) -> *mut ibv_srq)
    };
    (__ibv_reg_mr $c:ident $_:tt) => {
        for access in ACCESS {
            method!(rig, reg_mr(rig.object(), rig.object(), 9, access),
                $c(rig.object() => *mut ibv_pd, rig.object() => *mut c_void, 9 => usize, access => u32, 1 => i32) -> *mut ibv_mr)
        }
    };
    (__ibv_reg_mr_iova $c:ident $_:tt) => {
        for access in ACCESS {
            method!(rig, reg_mr_iova(rig.object(), rig.object(), 9, 5, access),
                $c(rig.object() => *mut ibv_pd, rig.object() => *mut c_void, 9 => usize, 5 => u64, access => u32, 1 => i32) -> *mut ibv_mr)
        }
    };
    (ibv_is_qpt_supported $c:ident $_:tt) => {
        for (caps, kind) in (0..1024).flat_map(|caps| (0..31).map(move |kind| (caps, kind))) {
            // SAFETY: the types are those of the header, and the shift is in range.
            assert_eq!(ibv_is_qpt_supported(caps, kind), unsafe { in_c!($c(caps => u32, kind => u32) -> i32) });
        }
    };
    (ibv_inc_rkey $c:ident $_:tt) => { compare!(@pure ibv_inc_rkey $c u32) };
    (ibv_flow_label_to_udp_sport $c:ident $_:tt) => { compare!(@pure ibv_flow_label_to_udp_sport $c u16) };
    (@pure $name:ident $c:ident $ret:ty) => {
        for value in (0..=u32::MAX).step_by(65_521) {
            // SAFETY: the types are those of the header.
            assert_eq!($name(value), unsafe { in_c!($c(value => u32) -> $ret) }, "of {value:#x}");
        }
    };
    ($name:ident $c:ident ($($parameter:tt)*)) => {
        ($name as unsafe fn($($parameter),*) -> _).compare(stringify!($name), $c)
    };
}

macro_rules! inline_verbs {
    ($($name:tt $c:ident $parameters:tt)*) => {
        unsafe extern "C" {
            $(safe static $c: CFunction;)*
        }

        #[test]
        fn every_inline_function_does_what_c_does() {
            let names = [$(stringify!($name)),*];
            for known in ["ibv_post_send", "ibv_alloc_dm", "__ibv_reg_mr", "rdma_get_peer_addr"] {
                assert!(names.contains(&known), "{known} was not found in the headers");
            }
            $(compare!($name $c $parameters);)*
            println!("{} functions agree", names.len());
        }
    };
}
include!(concat!(env!("OUT_DIR"), "/inline.rs"));
