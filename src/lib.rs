//! A safe RDMA stack.
