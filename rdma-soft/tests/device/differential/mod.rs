//! Plays the same random verbs on soft0 and on the system's device, and compares after each.

mod comparison;
mod script;
mod world;

use std::time::{Duration, Instant};

use rdma_sys_gen::*;

use self::comparison::Comparison;
use self::script::{Random, Step, Verb};
use self::world::World;

const STEPS: usize = 40;

/// How long the two may disagree, as neither works in step with the program.
const SETTLING: Duration = Duration::from_secs(10);

/// Gives how many completions succeeded and failed, or an account of the first difference.
fn play(seed: u64, referee: &'static Verbs) -> Result<[usize; 2], String> {
    let mut random = Random::new(seed);
    let transport = random.pick(&[IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD]);
    let mut worlds = [rdma_soft::verbs(), referee].map(|verbs| World::new(verbs, transport));
    let (mut history, mut counts) = (Vec::new(), [0; 2]);
    let mut comparison = Comparison::default();
    for _ in 0..STEPS {
        for step in Step::choose(&mut random, &worlds[0]) {
            history.push(step);
            if matches!(step.verb, Verb::Reconnect) {
                comparison = Comparison::default();
            }
            worlds.iter_mut().for_each(|world| world.apply(step));
            let deadline = Instant::now() + SETTLING;
            while !worlds
                .iter_mut()
                .fold(true, |idle, world| idle & world.observe())
                || worlds[0].awaits_arrival(step)
                || !comparison.agree(&worlds[0].seen, &worlds[1].seen)
            {
                if Instant::now() > deadline {
                    let recent = &history[history.len().saturating_sub(2)..];
                    return Err(format!(
                        "seed {seed}, transport {transport}, after {recent:?}\n soft0:   {:?}\n referee: {:?}",
                        worlds[0].seen, worlds[1].seen
                    ));
                }
                std::thread::yield_now();
            }
            for outcome in worlds[0]
                .seen
                .iter()
                .flat_map(|seen| seen.sends.iter().chain(&seen.receives))
            {
                counts[usize::from(outcome.status != IBV_WC_SUCCESS)] += 1;
            }
            worlds.iter_mut().for_each(World::forget);
        }
    }
    Ok(counts)
}

#[test]
#[ignore = "needs Soft-RoCE: run `cargo xtask test-soft differential`"]
fn soft0_agrees_with_the_system_device() {
    let seeds = std::env::var("RDMA_SOFT_SEEDS").unwrap_or_else(|_| "0+50".into());
    let (first, count) = seeds
        .split_once('+')
        .expect("RDMA_SOFT_SEEDS is FIRST+COUNT");
    let (first, count): (u64, u64) = (first.parse().unwrap(), count.parse().unwrap());
    let (mut succeeded, mut failed, mut differences) = (0, 0, Vec::new());
    for seed in first..first + count {
        match play(seed, Verbs::system().unwrap()) {
            Ok([good, bad]) => (succeeded, failed) = (succeeded + good, failed + bad),
            Err(difference) => differences.push(difference),
        }
        if differences.len() == 8 {
            break;
        }
    }
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
    assert!(succeeded > 0);
    println!(
        "{count} sequences agree, with {succeeded} successful and {failed} failed completions"
    );
}
