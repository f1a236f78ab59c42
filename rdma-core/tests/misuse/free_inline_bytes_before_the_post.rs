use rdma_core::{QueuePair, Work};

fn misuse(queue_pair: &mut QueuePair, bytes: Vec<u8>) {
    let mut batch = queue_pair.batch();
    batch.push(Work::send_inline(&bytes)).unwrap();
    drop(bytes);
}

fn main() {}
