//! Drives RDMA endpoints on tokio or async-io.
