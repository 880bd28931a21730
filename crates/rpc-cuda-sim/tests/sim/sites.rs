//! One wait can be found and taken out by its place in the source.

use rpc_cuda_sim::rig::Gpu;
use rpc_cuda_sim::{POISON, Setup, Sim, Skip, probe, with_stand_in};

use crate::expect_violation;

const FIRST_WAIT: u32 = line!() + 12;
const SECOND_WAIT: u32 = FIRST_WAIT + 1;

/// Fills memory on one stream, and reads it on two others that each wait at their own site.
fn fill_and_read() -> [Vec<u8>; 2] {
    let gpu = Gpu::new(0);
    let (producer, filled, memory) = (gpu.stream(), gpu.event(), gpu.memory(1));
    let readers = [gpu.stream(), gpu.stream()];
    producer.fill(memory, 7);
    producer.record(filled);
    // The second visit to each site is answered from the cache.
    for _ in 0..2 {
        readers[0].wait(filled);
        readers[1].wait(filled);
    }
    readers.map(|reader| reader.read(memory))
}

fn site(line: u32) -> String {
    format!("{}:{line}", file!())
}

fn setup() -> Setup {
    Setup {
        site_roots: vec!["crates/rpc-cuda-sim/src".into(), file!().into()],
        site_wrappers: vec!["rig.rs".into()],
        ..Setup::default()
    }
}

#[test]
fn each_site_beyond_the_wrapper_is_logged() {
    let setup = Setup {
        log_sites: true,
        ..setup()
    };
    with_stand_in(setup, || {
        assert_eq!(fill_and_read(), [[7], [7]]);
        let sim = Sim::from_env().unwrap();
        assert_eq!(sim.wait_sites(), [FIRST_WAIT, SECOND_WAIT].map(site).into());
        assert_eq!(sim.sites("cuEventRecord").len(), 1);
    });
}

#[test]
fn only_the_named_wait_is_skipped() {
    let setup = Setup {
        skip: vec![Skip::wait(&site(FIRST_WAIT))],
        ..setup()
    };
    with_stand_in(setup, || {
        assert_eq!(fill_and_read(), [[POISON], [7]]);
        expect_violation("race");
        assert_eq!(probe::report().skipped, 2);
    });
}
