use rdma_core::transport::Ud;
use rdma_core::{Buffer, QueuePair, RemoteRegion, Work};

fn misuse(queue_pair: &mut QueuePair<Ud>, buffer: Buffer, source: RemoteRegion) {
    queue_pair.post(Work::read(buffer, source)).unwrap();
}

fn main() {}
