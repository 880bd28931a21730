//! A worker with few descriptors: each peer takes little, and the limit is named once it is reached.

use rpc_testkit::{Group, Worker, event, scenario};

use crate::functions::assert_answers;

fn limited(name: &str, descriptors: usize) -> Worker {
    let script = format!("ulimit -n {descriptors} && exec \"$@\"");
    Worker::named(name).through(["sh", "-c", &script, "sh"].map(str::to_owned))
}

/// <https://github.com/pytorch/tensorpipe/issues/460>
#[test]
fn a_hundred_peers_fit_a_low_limit_and_past_it_both_directions_name_it() {
    scenario(async {
        let peers: Vec<_> = (0..100).map(|n| format!("peer{n}")).collect();
        let mut builder = Group::builder()
            .worker(limited("roomy", 200))
            .worker(limited("cramped", 64));
        for (name, links) in peers.iter().zip(["shm,tcp", "tcp"].iter().cycle()) {
            builder = builder.worker(Worker::named(name).set("TENSOR_RPC_TRANSPORTS", links));
        }
        let group = builder.start().await;
        assert_answers(&group, "cramped").await;
        let call = |from, to| group.call_from(from, to, "note", "ran");

        let (called, calling) = peers.split_at(50);
        for (called, calling) in called.iter().zip(calling) {
            call("roomy", called).await.unwrap();
            call(calling, "roomy").await.unwrap();
        }

        let dialling = called.iter().map(|peer| ("cramped", &**peer));
        let dialled = calling.iter().map(|peer| (&**peer, "cramped"));
        let mut served = 0;
        for calls in [dialling.collect::<Vec<_>>(), dialled.collect()] {
            let mut refused = 0;
            for (from, to) in calls {
                match call(from, to).await {
                    Ok(()) => served += 1,
                    Err(failure) => {
                        failure.assert_names("Unreachable", &[to, "ulimit -n"]);
                        refused += 1;
                    }
                }
            }
            assert!(refused > 0, "the limit was never reached");
        }
        assert_eq!(event::count("ran"), 100 + served);
        call("cramped", "peer0").await.unwrap();
        assert_answers(&group, "cramped").await;
    });
}
