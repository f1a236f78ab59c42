//! The kinds of queue pair. Each is a type, so work that a kind cannot do does not compile.

use rdma_sys_gen as sys;

/// A reliable connection: every operation, in order and acknowledged.
#[derive(Debug)]
pub enum Rc {}

/// An unreliable connection: sends and writes, which may be lost.
#[derive(Debug)]
pub enum Uc {}

/// Unreliable datagrams of up to one MTU, to any number of peers.
#[derive(Debug)]
pub enum Ud {}

/// [`Rc`], [`Uc`] or [`Ud`].
pub trait Transport: sealed::Sealed + Send + Sync + 'static {}

/// [`Rc`] or [`Uc`].
pub trait Connected: Transport {}

impl Transport for Rc {}
impl Transport for Uc {}
impl Transport for Ud {}
impl Connected for Rc {}
impl Connected for Uc {}

mod sealed {
    pub trait Sealed {
        const CODE: rdma_sys_gen::ibv_qp_type;
    }
}

impl sealed::Sealed for Rc {
    const CODE: sys::ibv_qp_type = sys::IBV_QPT_RC;
}

impl sealed::Sealed for Uc {
    const CODE: sys::ibv_qp_type = sys::IBV_QPT_UC;
}

impl sealed::Sealed for Ud {
    const CODE: sys::ibv_qp_type = sys::IBV_QPT_UD;
}
