//! Sets `cfg(memfd)` where the shared-memory link can be built.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(memfd)");
    let linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    // `--cfg tensor_rpc_no_memfd` lets a Linux machine test what other systems build.
    if linux && std::env::var_os("CARGO_CFG_TENSOR_RPC_NO_MEMFD").is_none() {
        println!("cargo::rustc-cfg=memfd");
    }
}
