//! `tensor-rpc status`.

use std::net::Ipv4Addr;
use std::time::Duration;

use rpc_core::store::{Secret, StoreServer};
use rpc_core::{Agent, Call, Transport};
use rpc_testkit::{Group, Worker, event, reserve_port, scenario, scenario_encrypted, until};
use serde_json::Value;

use crate::launch::{Launch, assert_has, beside, printed};
use crate::work::{hang, nap, wait_for};

fn json(args: &[&str]) -> Value {
    let text = printed(&mut beside(&[&["status", "--json"], args].concat())).1;
    serde_json::from_str(&text).unwrap_or_else(|_| panic!("{text}"))
}

fn liveness(status: &Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    let of = |worker: &Value| word(&worker["name"]) + " " + &word(&worker["liveness"]);
    status["groups"][0]
        .as_array()
        .unwrap()
        .iter()
        .map(of)
        .collect()
}

#[test]
fn stuck_calls_show_with_whom_they_wait_for_and_nobody_joins() {
    scenario(async {
        let db = Worker::named("db").set("TENSOR_RPC_HANDLER_THREADS", 1);
        let db = db.set("TENSOR_RPC_TRANSPORTS", "tcp");
        let group = Group::builder().workers(["server"]).worker(db);
        let group = group.device_maps("cpu=server/sim:0").start().await;
        let _stuck = group.call("server", wait_for("db".into()));
        event::seen("hanging").await;
        let _behind = group.call("db", hang());
        until("the second call", || {
            json(&[])["groups"][0][2]["load"]["handlers_queued"] == 1
        })
        .await;

        let (code, text) = printed(&mut beside(&["status"]));
        assert_eq!(code, Some(0), "{text}");
        let pid = group.process("db").pid().to_string();
        assert_has(&text, &["db", "2", "alive", &pid]);
        assert_has(&text, &["driver", "shm", "server"]);
        assert_has(
            &text,
            &["server", "tcp", "db", "shm:", "TENSOR_RPC_TRANSPORTS"],
        );
        assert_has(&text, &["driver", "server", "cpu to sim:0"]);
        assert_has(
            &text,
            &["wait_for", "driver", "server", "runs, and waits for db"],
        );
        assert_has(&text, &["└ hang", "server", "db", "runs"]);
        assert_has(
            &text,
            &["hang", "driver", "db", "waits for a handler thread"],
        );

        let status = json(&[]);
        assert_eq!(
            liveness(&status),
            ["driver alive", "server alive", "db alive"]
        );
        let calls = &status["groups"][0][1]["calls"];
        assert_eq!(calls[0]["callee"], "db");
        assert_eq!(calls[0]["nested_in"]["caller"], "driver");
        assert_eq!(calls[1]["stage"], "running");
        assert_eq!(group.workers().len(), 3);
    });
}

#[test]
fn frozen_dead_and_leaving_workers_are_told_apart() {
    scenario(async {
        let group = Group::on(Transport::SharedMemory);
        let group = group.workers(["frozen", "dead", "leaving"]).linked().await;
        group.process("frozen").freeze();
        group.process("dead").kill();
        group.process("leaving").begin_shutdown();
        group.call("dead", hang()).await.unwrap_err();
        let (code, text) = printed(&mut beside(&["status"]));
        assert_eq!(code, Some(1), "{text}");
        assert_has(&text, &["frozen", "silent"]);
        assert_has(&text, &["dead:", "says that it is dead"]);
        assert_has(&text, &["leaving", "shutting down"]);
    });
}

fn worker(name: &str, store: &str, link: &str) -> Worker {
    let worker = Worker::named(name).set("TENSOR_RPC_STORE", store);
    worker.set("TENSOR_RPC_TRANSPORTS", link)
}

#[test]
fn a_group_is_found_on_each_store_while_it_forms_and_afterwards() {
    scenario_encrypted(async {
        let (secret, folder) = (Secret::load().unwrap(), tempfile::tempdir().unwrap());
        let server = StoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), &secret)
            .await
            .unwrap();
        let (master, file) = (reserve_port(), folder.path().join("store"));
        for (url, typed, link) in [
            (format!("tcp://{master}"), format!(" {master}\n"), "tcp"),
            (
                server.url().to_string(),
                server.url().to_string().to_uppercase(),
                "grpc",
            ),
            (
                format!("file://{}", file.display()),
                format!("file://{}", file.display()),
                "tcp",
            ),
        ] {
            let start = |name, rank| {
                worker(name, &url, link)
                    .set("RANK", rank)
                    .set("WORLD_SIZE", 2)
                    .spawn()
            };
            let (first, look) = (start("a", 0), || {
                printed(&mut beside(&["status", &typed])).1
            });
            until("the first", || {
                look().contains("1 of 2 workers arrived: \"a\"")
            })
            .await;
            assert_has(&look(), &["missing: id 1"]);
            let second = start("b", 1);
            let _ = (
                first.joined().await.unwrap(),
                second.joined().await.unwrap(),
            );
            assert_eq!(liveness(&json(&[&typed])), ["a alive", "b alive"], "{url}");

            let (code, text) =
                printed(beside(&["status", &typed]).env("TENSOR_RPC_SECRET", "other"));
            assert!(code == Some(1) && text.contains("secret"), "{text}");
        }
    });
}

#[test]
fn an_elastic_group_shows_its_members_and_its_dead_under_its_name() {
    scenario(async {
        let store =
            StoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), &Secret::load().unwrap()).await;
        let (store, mut members) = (store.unwrap(), Vec::new());
        let url = store.url().to_string();
        for name in ["stays", "dies", "leaves"] {
            members.push(
                worker(name, &url, "shm,tcp")
                    .set("TENSOR_RPC_GROUP", "job")
                    .spawn(),
            );
            members.last().unwrap().joined().await.unwrap();
        }
        members[2].begin_shutdown();
        members[2].left().await;
        members[1].kill();
        let expected = ["stays alive", "dies gone"];
        until("the news", || {
            liveness(&json(&[&url, "--group", " Job"])) == expected
        })
        .await;
        assert_eq!(liveness(&json(&[])), expected);
        assert_has(
            &printed(&mut beside(&["status", &url])).1,
            &["no group", "name"],
        );
    });
}

#[test]
fn watching_follows_a_group_from_before_its_start_and_prints_names_as_text() {
    scenario(async {
        let mut watch = Launch::of(&mut beside(&[
            "status", "--watch", "--json", "--every", "20ms",
        ]));
        assert_has(&watch.line(), &["\"error\"", "no worker on this host"]);
        let group = Group::on(Transport::SharedMemory)
            .workers(["server"])
            .linked()
            .await;
        until("a look at it", || {
            watch.line().contains("\"name\":\"server\"")
        })
        .await;
        drop(watch);

        group.process("server").freeze();
        let _call = group.call("server", Call::<()>::by_name("a\x1b[2J\nb", ()));
        let text = printed(&mut beside(&["status"])).1;
        assert_has(&text, &[r"a\u{1b}[2J\nb", "driver", "server", "sent"]);
    });
}

#[test]
fn a_report_of_many_calls_has_the_oldest() {
    scenario(async {
        let store = std::sync::Arc::new(rpc_core::store::MemoryStore::new());
        let builder = Agent::builder("alone").world_size(1).store(store);
        let agent = builder.handler_threads(1).join().await.unwrap();
        let _oldest = agent.call("alone", hang());
        event::seen("hanging").await;
        tokio::time::sleep(Duration::from_millis(50)).await;
        let later = |_| agent.call("alone", nap(rpc_core::Tensor::scalar(0u8), 0));
        let _later: Vec<_> = (0..5000).map(later).collect();
        let text = printed(&mut beside(&["status"])).1;
        assert_has(&text, &["hang", "runs"]);
        assert_has(&text, &["nap", "waits for a handler thread"]);
        assert_has(&text, &["more calls are in flight"]);
        let report = &json(&[])["groups"][0][0];
        assert_eq!(report["load"]["calls_awaited"], 5001);
        assert_eq!(report["calls"].as_array().unwrap().len(), 200);
    });
}

#[test]
fn calls_that_are_alike_share_a_row_and_a_link_that_was_never_tried_has_its_reason() {
    scenario(async {
        let master = reserve_port();
        let start = |name, rank| {
            Worker::named(name)
                .ranked(rank, 3, master)
                .set("TENSOR_RPC_TRANSPORTS", "tcp")
                .spawn()
        };
        let workers = [start("a", 0), start("b", 1), start("c", 2)];
        for worker in &workers {
            worker.joined().await.unwrap();
        }
        let calls = [1, 2].map(|from| workers[from].call("a", "hang_on", ""));
        tokio::select! {
            _ = futures::future::join_all(calls) => panic!("they have ended"),
            () = event::seen_times("hanging", 2) => {}
        }
        let text = printed(&mut beside(&["status", &master.to_string()])).1;
        assert_has(&text, &["hang_on", "2", "and 1 more", "a", "runs"]);
        assert_has(&text, &["a", "tcp", "b c", "shm:", "TENSOR_RPC_TRANSPORTS"]);
    });
}

#[test]
fn a_store_that_is_not_there_is_named() {
    scenario(async {
        let (port, folder) = (reserve_port().to_string(), tempfile::tempdir().unwrap());
        let file = folder.path().join("absent").display().to_string();
        for (store, word) in [
            (&*port, &*port),
            (&format!("file://{file}"), &file),
            ("host", "port"),
        ] {
            let (code, text) = printed(&mut beside(&["status", store]));
            assert!(matches!(code, Some(1 | 2)) && text.contains(word), "{text}");
        }
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
        std::fs::write(&file, "").unwrap();
        assert_has(
            &printed(&mut beside(&["status", &format!("file://{file}")])).1,
            &["no worker has it open"],
        );
        assert!(std::fs::exists(&file).unwrap());
        assert_has(
            &printed(&mut beside(&["status", "--group", "job"])).1,
            &["no store is known"],
        );
    });
}
