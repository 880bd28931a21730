//! The gRPC link through a real HTTP/2 proxy.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command};
use std::time::Duration;

use rpc_core::{CallErrorKind, Tensor, Transport, function};
use rpc_testkit::{
    Direction, Group, MIB, Proxy, Worker, config_folder, event, fails, pattern, reserve_port,
    scenario, until,
};

/// Longer than the link's keep-alive interval, with room for a loaded machine.
const IDLE_LIMIT: Duration = Duration::from_secs(9);

struct Nginx {
    process: Child,
    address: SocketAddr,
}

impl Nginx {
    async fn before(worker: SocketAddr) -> Self {
        let (folder, address, idle) = (config_folder(), reserve_port(), IDLE_LIMIT.as_secs());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|it| format!("{it}_temp_path {it};")).concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                access_log off; {temporary}
                client_body_timeout {idle}; grpc_read_timeout {idle}; grpc_send_timeout {idle};
                server {{
                    listen {address} http2;
                    client_max_body_size 0;
                    location /tensor_rpc.Link/ {{ grpc_pass grpc://{worker}; }}
                }}
            }}"
        );
        fs::write(folder.join("nginx.conf"), config).unwrap();
        let mut command = Command::new("nginx");
        command
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(folder);
        let process = command
            .spawn()
            .expect("nginx: install Debian's nginx-light");
        until("nginx to listen", || TcpStream::connect(address).is_ok()).await;
        Self { process, address }
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        self.process.kill().and(self.process.wait()).unwrap();
    }
}

/// A driver that reaches "server" only through nginx, and a tap on what nginx passes on.
async fn behind_nginx() -> (Group, Nginx, Proxy) {
    let (bound, tap) = (reserve_port(), Proxy::default());
    let nginx = Nginx::before(tap.front(bound, Direction::ToWorker)).await;
    let server = Worker::named("server")
        .set("TENSOR_RPC_TRANSPORTS", "tcp,grpc")
        .set("TENSOR_RPC_BIND", bound)
        .set("TENSOR_RPC_ADVERTISE", nginx.address);
    let group = Group::builder().driver(|it| it.transports([Transport::Tcp, Transport::Grpc]));
    (group.worker(server).start().await, nginx, tap)
}

#[function]
async fn reflect(x: Tensor, after: Duration) -> Tensor {
    event::record("arrived");
    tokio::time::sleep(after).await;
    x
}

async fn assert_reflects(group: &Group, len: usize, after: Duration) {
    let x = pattern::tensor(len, 1);
    assert!(
        group
            .call("server", reflect(x.clone(), after))
            .await
            .unwrap()
            == x
    );
}

#[test]
fn tcp_gives_way_to_grpc_which_carries_calls_and_lanes_both_ways() {
    scenario(async {
        let (group, _nginx, tap) = behind_nginx().await;
        for len in [0, 100, 100_000, MIB, 40 * MIB] {
            assert_reflects(&group, len, Duration::ZERO).await;
        }
        let link = group.link("server").unwrap();
        assert_eq!(link.transport, Transport::Grpc);
        assert!(
            matches!(link.fallbacks[..], [(Transport::Tcp, _)]),
            "{link:?}"
        );
        crate::networks::converse(group.process("server"), "driver").await;
        assert_eq!(tap.accepted(), 3, "one link and two lanes");
        assert!(tap.forwarded(Direction::ToDriver) > 44 * MIB);
        group.finish().await;
    });
}

#[test]
fn what_the_proxy_passes_on_is_encrypted() {
    scenario(async {
        let (group, _nginx, tap) = behind_nginx().await;
        tap.record();
        assert_reflects(&group, 1000, Duration::ZERO).await;
        assert!(tap.saw(b"tensor-rpc link"));
        assert!(!tap.saw(&pattern::bytes(1000, 1)[..32]) && !tap.saw(b"reflect"));
    });
}

#[test]
fn lanes_that_stay_idle_outlast_the_proxys_timeouts() {
    scenario(async {
        let (group, _nginx, tap) = behind_nginx().await;
        assert_reflects(&group, 8 * MIB, IDLE_LIMIT + Duration::from_secs(2)).await;
        assert_eq!(tap.accepted(), 3);
    });
}

#[test]
fn a_broken_stream_is_dialled_again_and_a_dead_worker_is_found_out() {
    scenario(async {
        let (group, _nginx, tap) = behind_nginx().await;
        let hold = || group.call("server", reflect(pattern::tensor(8, 0), Duration::MAX));
        let held = hold();
        event::seen("arrived").await;
        tap.cut().await;
        fails!(held.await, CallErrorKind::LinkBroken(_));
        assert_reflects(&group, 8 * MIB, Duration::ZERO).await;

        let held = hold();
        event::seen_times("arrived", 3).await;
        group.process("server").kill();
        fails!(held.await, CallErrorKind::LinkBroken(_));
        fails!(hold().await, CallErrorKind::PeerDead(_));
    });
}
