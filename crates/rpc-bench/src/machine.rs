//! What Linux says about the hardware and about a process.

use std::fs::read_to_string;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// A sentence that names the hardware.
pub(crate) fn describe() -> Result<String> {
    let processors = read_to_string("/proc/cpuinfo")?;
    Ok(format!(
        "Measured on {} cores of {} with {:.0} GiB of memory, under Linux {}.",
        std::thread::available_parallelism()?,
        field(&processors, "model name").unwrap_or(std::env::consts::ARCH),
        bytes_in("/proc/meminfo", "MemTotal")? as f64 / f64::from(1 << 30),
        read_to_string("/proc/sys/kernel/osrelease")?.trim(),
    ))
}

/// The CPU time of all the threads of a process, in the kernel and outside it.
pub(crate) fn cpu_time(pid: u32) -> Result<Duration> {
    let clock = clock_getcpuclockid(Pid::from_raw(pid.try_into()?))?;
    Ok(clock.now()?.into())
}

/// The resident bytes of a process, with the shared memory that it has touched.
pub(crate) fn resident(pid: u32) -> Result<u64> {
    bytes_in(&format!("/proc/{pid}/status"), "VmRSS")
}

/// The most that [`resident`] has ever been.
pub(crate) fn peak_resident(pid: u32) -> Result<u64> {
    bytes_in(&format!("/proc/{pid}/status"), "VmHWM")
}

/// Confines this thread, and those that it starts, to the first `cores` that it may use.
pub(crate) fn confine_to(cores: usize) -> Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let mut chosen = CpuSet::new();
    (0..CpuSet::count())
        .filter(|&core| allowed.is_set(core) == Ok(true))
        .take(cores)
        .try_for_each(|core| chosen.set(core))?;
    Ok(sched_setaffinity(this_thread, &chosen)?)
}

fn bytes_in(path: &str, name: &str) -> Result<u64> {
    let text = read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let kib = field(&text, name)
        .and_then(|value| value.strip_suffix(" kB")?.parse::<u64>().ok())
        .with_context(|| format!("{path} gives no {name}; has the process ended?"))?;
    Ok(kib << 10)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find_map(|(key, value)| (key.trim() == name).then(|| value.trim()))
}
