use rdma_core::Frozen;

fn misuse(mut frozen: Frozen) {
    frozen[0] = 1;
}

fn main() {}
