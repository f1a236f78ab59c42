//! Pools of registered memory for RDMA.
