//! The tests that need a device. `RDMA_DEVICE` chooses it.

#[macro_use]
mod support;

mod cards;
mod chunk_store;
#[cfg(feature = "cli")]
mod cli;
mod drivers;
mod examples;
mod fabric;
mod file_copy;
mod gpu;
mod hosts;
mod launcher;
mod net;
mod pool;
mod rpc;
mod siblings;
mod tcp;
mod verbs;

fn main() -> std::process::ExitCode {
    if hosts::in_two_guests() {
        return support::harness::main_in_order(hosts::TESTS, &hosts::peers());
    }
    let tests = [
        verbs::addressing::TESTS,
        #[cfg(feature = "checking")]
        verbs::checking::TESTS,
        #[cfg(feature = "cm")]
        verbs::cm::connections::TESTS,
        #[cfg(feature = "cm")]
        verbs::cm::refusals::TESTS,
        verbs::connecting::TESTS,
        verbs::dead_keys::TESTS,
        verbs::devices::TESTS,
        verbs::failing_verbs::TESTS,
        verbs::grants::TESTS,
        verbs::queues::TESTS,
        verbs::teardown::TESTS,
        verbs::completion_queues::TESTS,
        verbs::injected_faults::TESTS,
        verbs::inline_lists::TESTS,
        verbs::memory::TESTS,
        verbs::operations::TESTS,
        verbs::random::TESTS,
        verbs::read_only::TESTS,
        verbs::registering::TESTS,
        verbs::shared_queues::TESTS,
        verbs::slab::TESTS,
        verbs::stalled_peers::TESTS,
        verbs::states::TESTS,
        verbs::unreliable::TESTS,
        &pool::tests(),
        &rpc::tests(),
        &net::tests(),
        &tcp::tests(),
        &gpu::tests(),
        drivers::TESTS,
        #[cfg(feature = "cli")]
        cli::TESTS,
        cards::TESTS,
        fabric::TESTS,
        chunk_store::TESTS,
        examples::TESTS,
        file_copy::TESTS,
        hosts::TESTS,
        launcher::TESTS,
        siblings::TESTS,
    ];
    let peers = [
        verbs::addressing::PEERS,
        #[cfg(feature = "checking")]
        verbs::checking::PEERS,
        #[cfg(feature = "cm")]
        verbs::cm::connections::PEERS,
        verbs::connecting::PEERS,
        verbs::random::PEERS,
        &pool::peers(),
        rpc::PEERS,
        cards::PEERS,
        fabric::PEERS,
        launcher::PEERS,
        siblings::PEERS,
        &net::peers(),
        &tcp::peers(),
    ];
    support::harness::main(&tests.concat(), &peers.concat())
}
