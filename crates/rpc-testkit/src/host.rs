//! Hosts for a test: network namespaces joined by veth, which touch nothing outside themselves.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use rpc_core::Encryption;
use rpc_core::store::{Secret, StoreServer, Trust};
use rustix::net::{AddressFamily, SocketType, eth};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::scenario::folder;
use crate::worker::Worker;

const NEEDS: &str = "this test needs root, and Debian's util-linux and iproute2";

/// A network namespace with an `/etc/hosts` of its own. It lasts as long as any clone or worker does.
#[derive(Clone)]
pub struct Host(Arc<Keeper>);

/// The process that holds a host's namespaces.
struct Keeper(Child);

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Host {
    /// Whether this process has the rights and the programs to make hosts.
    pub fn can_be_made() -> bool {
        let mut trial = Command::new("unshare");
        let trial = trial.args(["--net", "--mount", "ip", "link", "set", "lo", "up"]);
        trial.output().is_ok_and(|output| output.status.success())
    }

    /// `names` is what its `/etc/hosts` holds besides localhost.
    pub fn new(names: &str) -> Self {
        let mut keeper = Command::new("unshare")
            .args(["--net", "--mount", "sh", "-c", "echo && exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect(NEEDS);
        // Until it has spoken, its namespaces may still be ours.
        let spoke = keeper.stdout.take().unwrap().read_exact(&mut [0]);
        spoke.expect(NEEDS);
        let file = folder().join(format!("hosts-{}", keeper.id()));
        fs::write(&file, format!("127.0.0.1 localhost\n{names}\n")).unwrap();
        let host = Self(Arc::new(Keeper(keeper)));
        host.run(&format!(
            "mount --no-mtab --bind {} /etc/hosts",
            file.display()
        ));
        host.run("ip link set lo up");
        host
    }

    /// Joins two hosts by a cable, and gives each end its addresses.
    pub fn connect(&self, ours: &[&str], other: &Self, theirs: &[&str]) {
        self.run(&format!(
            "ip link add eth0 type veth peer eth0 netns {}",
            other.pid()
        ));
        for (host, addresses) in [(self, ours), (other, theirs)] {
            for address in addresses {
                let at_once = if address.contains(':') { "nodad" } else { "" };
                host.run(&format!("ip address add {address} dev eth0 {at_once}"));
            }
            host.run("ip link set eth0 up");
        }
    }

    /// Plugs the cable of [`Self::connect`] in, or pulls it out.
    pub fn plug(&self, is_in: bool) {
        let state = if is_in { "up" } else { "down" };
        self.run(&format!("ip link set eth0 {state}"));
    }

    fn pid(&self) -> u32 {
        self.0.0.id()
    }

    /// The start of a command line that runs its further arguments here.
    pub fn entrance(&self) -> [String; 4] {
        let target = format!("--target={}", self.pid());
        ["nsenter", &target, "--net", "--mount"].map(str::to_owned)
    }

    /// Runs a command here, which must succeed. Its words are split at spaces.
    pub fn run(&self, line: &str) {
        let [program, arguments @ ..] = self.entrance();
        let mut command = Command::new(program);
        let status = command
            .args(arguments)
            .args(line.split_whitespace())
            .status();
        assert!(status.expect(NEEDS).success(), "`{line}` failed; {NEEDS}");
    }

    /// A worker that will start here.
    pub fn worker(&self, name: &str) -> Worker {
        Worker::named(name).through(self.entrance())
    }

    /// Runs `work` on a thread of this host's. The sockets that it opens stay there.
    fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        let there = || {
            let network = Some(LinkNameSpaceType::Network);
            move_into_link_name_space(namespace.as_fd(), network).expect(NEEDS);
            work()
        };
        thread::scope(|scope| scope.spawn(there).join().unwrap())
    }

    /// Serves a `grpc://` store here, from the driver's runtime.
    pub fn store(&self, address: &str, encryption: Encryption) -> StoreServer {
        let (runtime, secret) = (tokio::runtime::Handle::current(), Secret::load().unwrap());
        let bind = StoreServer::bind(address.parse().unwrap(), Trust { secret, encryption });
        self.enter(|| runtime.block_on(bind)).unwrap()
    }

    /// Passes connections to `port` here on to `target` on `other`, and counts them.
    pub fn forward(&self, port: &str, other: &Self, target: &str) -> Arc<AtomicUsize> {
        let [port, target] = [port, target].map(|it| it.parse::<SocketAddr>().unwrap());
        let listener = self.enter(|| TcpListener::bind(port)).unwrap();
        let (other, count) = (other.clone(), Arc::new(AtomicUsize::new(0)));
        let counted = count.clone();
        thread::spawn(move || {
            for outer in listener.incoming().flatten() {
                counted.fetch_add(1, SeqCst);
                let inner = other.enter(|| TcpStream::connect(target)).unwrap();
                let [outer, inner] = [outer, inner].map(Arc::new);
                for (from, to) in [(outer.clone(), inner.clone()), (inner, outer)] {
                    thread::spawn(move || {
                        io::copy(&mut &*from, &mut &*to).and(to.shutdown(Shutdown::Write))
                    });
                }
            }
        });
        count
    }

    /// Starts recording every packet of this host's.
    pub fn capture(&self) -> Capture {
        let open = || rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, Some(eth::ALL));
        let socket = self.enter(open).expect(NEEDS);
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).expect(NEEDS);
        rustix::io::ioctl_fionbio(&socket, true).unwrap();
        Capture(socket.into(), Vec::new())
    }
}

/// The packets that a host has sent and received.
pub struct Capture(File, Vec<u8>);

impl Capture {
    /// Whether any packet so far has held `text`.
    pub fn saw(&mut self, text: &str) -> bool {
        let Self(socket, packets) = self;
        let mut packet = vec![0; 128 << 10];
        while let Ok(len) = socket.read(&mut packet) {
            packets.extend_from_slice(&packet[..len]);
        }
        packets.windows(text.len()).any(|it| it == text.as_bytes())
    }
}
