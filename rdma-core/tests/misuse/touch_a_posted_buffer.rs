use rdma_core::{Buffer, QueuePair, Work};

fn misuse(queue_pair: &mut QueuePair, mut buffer: Buffer) {
    queue_pair.post(Work::send(buffer)).unwrap();
    buffer[0] = 1;
}

fn main() {}
