use rdma_core::Grant;

fn misuse(grant: &Grant) -> &[u8] {
    &grant[..]
}

fn main() {}
