//! The benchmark's entry point.

#[cfg(target_os = "linux")]
fn main() -> anyhow::Result<()> {
    rpc_bench::run()
}

#[cfg(not(target_os = "linux"))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("the benchmark runs on Linux only: it needs the shared-memory link and /proc")
}
