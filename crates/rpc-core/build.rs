//! Sets `cfg(memfd)` where the shared-memory link can be built.

/// For `cargo xtask`: builds what systems without memfd do, and the loom models in place of the links' tests.
/// Unlike a flag for the compiler, it leaves the dependencies' builds as they are.
const VARIANT: &str = "TENSOR_RPC_BUILD_TEST_VARIANT";

fn main() {
    println!("cargo::rerun-if-env-changed={VARIANT}");
    println!("cargo::rustc-check-cfg=cfg(fuzzing, memfd, tensor_rpc_loom)");
    if std::env::var_os(VARIANT).is_some() {
        println!("cargo::rustc-cfg=tensor_rpc_loom");
    } else if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cfg=memfd");
    }
}
