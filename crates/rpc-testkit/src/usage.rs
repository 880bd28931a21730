//! Reads a process's memory, CPU time, threads and descriptors from `/proc`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use procfs::net::{TcpNetEntry, TcpState, UnixState};
use procfs::process::{FDTarget, MMapPath, Process, Stat, Status};

/// A live view of what one process takes from the system.
pub struct Usage(Process);

impl Usage {
    /// The view of this process.
    pub fn own() -> Self {
        Self::of(std::process::id())
    }

    pub(crate) fn of(pid: u32) -> Self {
        Self(Process::new(pid as i32).expect("the process exists"))
    }

    /// Resident bytes, shared memory included.
    pub fn resident(&self) -> usize {
        self.status().vmrss.expect("a live process") as usize * 1024
    }

    /// [`resident`](Self::resident) without the pages of files, which in a test are mostly its own
    /// unoptimized code.
    pub fn resident_data(&self) -> usize {
        let status = self.status();
        let kib = status.rssanon.zip(status.rssshmem).expect("a live process");
        (kib.0 + kib.1) as usize * 1024
    }

    /// The most that [`resident`](Self::resident) has ever been.
    pub fn peak_resident(&self) -> usize {
        self.status().vmhwm.expect("a live process") as usize * 1024
    }

    /// User and system time so far, over all threads.
    pub fn cpu_time(&self) -> Duration {
        let stat = self.stat();
        Duration::from_secs(stat.utime + stat.stime) / procfs::ticks_per_second() as u32
    }

    /// How many threads it has.
    pub fn threads(&self) -> usize {
        self.stat().num_threads as usize
    }

    /// How many descriptors it has open.
    pub fn descriptors(&self) -> usize {
        self.0.fd().expect("descriptors").count()
    }

    /// The inodes of its sockets.
    pub fn sockets(&self) -> BTreeSet<u64> {
        self.sockets_by_descriptor()
            .map(|(_, inode)| inode)
            .collect()
    }

    pub(crate) fn sockets_by_descriptor(&self) -> impl Iterator<Item = (RawFd, u64)> + use<> {
        let descriptors = self.0.fd().expect("descriptors").flatten();
        descriptors.filter_map(|descriptor| match descriptor.target {
            FDTarget::Socket(inode) => Some((descriptor.fd, inode)),
            _ => None,
        })
    }

    /// The addresses on which it listens for TCP.
    pub fn listeners(&self) -> BTreeSet<SocketAddr> {
        self.tcp(TcpState::Listen)
            .map(|s| s.local_address)
            .collect()
    }

    /// How many open connections, TCP or Unix, it has accepted.
    pub fn accepted(&self) -> usize {
        let (sockets, listeners) = (self.sockets(), self.listeners());
        let tcp = self.tcp(TcpState::Established);
        let tcp = tcp.filter(|s| listeners.contains(&s.local_address));
        // Of a Unix connection's two ends, only the accepted one bears the listener's name.
        let unix = self
            .0
            .unix()
            .expect("Unix sockets")
            .into_iter()
            .filter(|s| {
                s.state == UnixState::CONNECTED && s.path.is_some() && sockets.contains(&s.inode)
            });
        tcp.count() + unix.count()
    }

    /// Whether `bytes`, which are this process's, lie in a memfd mapping.
    pub fn is_shared_memory(bytes: &[u8]) -> bool {
        let address = bytes.as_ptr() as u64;
        let maps = Self::own().0.maps().expect("mappings");
        maps.into_iter().any(|map| {
            (map.address.0..map.address.1).contains(&address)
                && matches!(map.pathname, MMapPath::Path(path) if path.to_string_lossy().contains("memfd:"))
        })
    }

    /// Whether every thread is in `state`, as `ps` spells it.
    pub(crate) fn all_threads_are(&self, state: char) -> bool {
        let threads = self.0.tasks().expect("threads").flatten();
        threads
            .flat_map(|thread| thread.stat())
            .all(|stat| stat.state == state)
    }

    fn tcp(&self, state: TcpState) -> impl Iterator<Item = TcpNetEntry> {
        let sockets = self.sockets();
        // A kernel without IPv6 has no table for it.
        let all = self.0.tcp().expect("TCP sockets").into_iter();
        let all = all.chain(self.0.tcp6().unwrap_or_default());
        all.filter(move |s| s.state == state && sockets.contains(&s.inode))
    }

    fn stat(&self) -> Stat {
        self.0.stat().expect("the process's counters")
    }

    fn status(&self) -> Status {
        self.0.status().expect("the process's status")
    }
}
