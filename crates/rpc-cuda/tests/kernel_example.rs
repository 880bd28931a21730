//! Runs the kernel example on the stand-in driver. It starts its workers from its own executable, so this
//! test has no harness.

#[cfg(target_os = "linux")]
#[path = "../examples/kernel.rs"]
mod example;

#[cfg(target_os = "linux")]
fn main() -> anyhow::Result<()> {
    use rpc_cuda_sim::{Setup, Sim};

    if Sim::from_env().is_some() {
        return example::main();
    }
    let sim = Sim::new();
    let secret = format!("{:x?}", rpc_core::store::nonce());
    let output = std::process::Command::new(std::env::current_exe()?)
        .envs(sim.env(&Setup::default()))
        .env("TENSOR_RPC_SECRET", secret)
        .output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    assert!(printed.contains("which is right") && printed.contains("cuda ipc"));
    sim.assert_clean();
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn main() {}
