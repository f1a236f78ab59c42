//! An RPC engine over RDMA that needs no async runtime.
