//! Uses the crates as a user would: from a crate outside the checkout, by git URL.

use std::env::consts::EXE_SUFFIX;

use anyhow::{Result, ensure};
use xshell::{Shell, TempDir, cmd};

use crate::{checkout, front_page, gpu_crates, target_folder, throwaway_secret};

/// Nothing but the `use` refers to the plug-in, so the linker is free to drop it.
const PLUG_IN: &str = r#"use rpc_cuda as _;

fn main() {
    let cuda = rpc_core::Device::new("cuda", 0);
    print!("{:?}", rpc_core::Tensor::scalar(0u8).to_device(cuda));
}
"#;

const PYTHON_CALL: &str = r#"
import sys, tensor_rpc as rpc
options = rpc.TensorPipeRpcBackendOptions(init_method="file://" + sys.argv[1])
rpc.init_rpc("alone", rank=0, world_size=1, rpc_backend_options=options)
assert rpc.rpc_sync("alone", sorted, ({2, 1},)) == [1, 2]
rpc.shutdown()
"#;

/// The checkout as git serves it. Changes that are not committed play no part.
struct LastCommit<'a> {
    sh: &'a Shell,
    url: String,
    commit: String,
}

impl<'a> LastCommit<'a> {
    fn find(sh: &'a Shell) -> Result<Self> {
        let url = format!("file://{}", checkout().display());
        let commit = cmd!(sh, "git rev-parse HEAD").read()?;
        Ok(Self { sh, url, commit })
    }

    fn file(&self, path: &str) -> Result<String> {
        let commit = &self.commit;
        Ok(cmd!(self.sh, "git show {commit}:{path}").read()?)
    }

    /// `manifest` is given the way to depend on our crates.
    fn new_crate(&self, source: &str, manifest: fn(&str) -> String) -> Result<TempDir> {
        let Self { sh, url, commit } = self;
        let manifest = manifest(&format!("{{ git = {url:?}, rev = {commit:?} }}"));
        let folder = sh.create_temp_dir()?;
        sh.write_file(folder.path().join("src/main.rs"), source)?;
        sh.write_file(folder.path().join("Cargo.toml"), manifest)?;
        for path in ["Cargo.lock", "rust-toolchain.toml"] {
            sh.write_file(folder.path().join(path), self.file(path)?)?;
        }
        Ok(folder)
    }
}

pub(crate) fn check(sh: &Shell) -> Result<()> {
    let last = LastCommit::find(sh)?;
    let source = front_page::source(&last.file("README.md")?)?;
    let front_page = last.new_crate(&source, front_page_manifest)?;

    // The crates are new each time, but they share their compiled dependencies.
    let target = target_folder();
    let _folder = sh.push_dir(front_page.path());
    cmd!(sh, "cargo build --target-dir {target}").run()?;
    front_page::run(&target.join(format!("debug/front-page{EXE_SUFFIX}")))?;
    gpu_crates::refuse_any(&cmd!(sh, "cargo tree --target all --prefix none").read()?)?;
    println!("The README's program runs from outside the checkout, and needs no GPU crate.");
    Ok(())
}

pub(crate) fn check_installs(sh: &Shell) -> Result<()> {
    let (last, folder) = (LastCommit::find(sh)?, sh.create_temp_dir()?);
    build_with_lto(&last)?;
    let _folder = sh.push_dir(folder.path());
    install_command(&last)?;
    install_package(&last)
}

fn install_command(LastCommit { sh, url, commit }: &LastCommit<'_>) -> Result<()> {
    let (root, target) = (sh.current_dir().join("installed"), target_folder());
    let install = cmd!(sh, "cargo install --git {url} --rev {commit} rpc-cli");
    // With the profile of the front page, so that its dependencies are reused.
    let install = install.args(["--locked", "--debug", "--config", "profile.dev.debug=false"]);
    let install = install.arg("--target-dir").arg(&target);
    install.arg("--root").arg(&root).run()?;
    cmd!(sh, "{root}/bin/tensor-rpc run -n 2 -- true").run()?;
    let status = cmd!(sh, "{root}/bin/tensor-rpc status etcd://127.0.0.1:1");
    let refusal = status
        .envs([throwaway_secret()])
        .ignore_status()
        .read_stderr()?;
    ensure!(
        refusal.contains("feature"),
        "built without etcd, the command did not name that feature: {refusal}"
    );
    Ok(())
}

fn install_package(LastCommit { sh, url, commit }: &LastCommit<'_>) -> Result<()> {
    let (environment, target) = (sh.current_dir().join("python"), target_folder());
    cmd!(sh, "python3 -m venv {environment}").run()?;
    let package = format!("git+{url}@{commit}#subdirectory=crates/rpc-python");
    cmd!(sh, "{environment}/bin/pip install --quiet {package}")
        .env("CARGO_TARGET_DIR", &target)
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("MATURIN_PEP517_ARGS", "--profile dev")
        .run()?;
    let store = sh.current_dir().join("store");
    let call = cmd!(sh, "{environment}/bin/python -c {PYTHON_CALL} {store}");
    call.envs([throwaway_secret()]).quiet().run()?;
    println!("pip installs the Python package from a git URL, and it needs no other package.");
    Ok(())
}

fn build_with_lto(last: &LastCommit<'_>) -> Result<()> {
    let plug_in = last.new_crate(PLUG_IN, plug_in_manifest)?;
    let (sh, target) = (last.sh, target_folder());
    let _folder = sh.push_dir(plug_in.path());
    let run = cmd!(sh, "cargo run --release --target-dir {target}");
    // So that the plug-in has a reason to give on a host with GPUs too.
    let printed = run.env("CUDA_VISIBLE_DEVICES", "").read()?;
    ensure!(
        printed.contains("Unavailable("),
        "built with LTO, rpc-cuda did not say why it is unavailable: {printed}"
    );
    println!("rpc-cuda stays registered in a release build with LTO: {printed}");
    Ok(())
}

fn front_page_manifest(ours: &str) -> String {
    format!(
        r#"[package]
name = "front-page"
edition = "2024"

[dependencies]
anyhow = "1"
rpc-core = {ours}
tokio = {{ version = "1", features = ["macros", "rt-multi-thread"] }}

[profile.dev]
debug = false

[workspace]
"#
    )
}

/// Only what the registration passes through is optimized, which keeps the build short.
fn plug_in_manifest(ours: &str) -> String {
    format!(
        r#"[package]
name = "plug-in"
edition = "2024"

[dependencies]
rpc-core = {ours}
rpc-cuda = {ours}

[profile.release]
lto = "fat"
package."*".opt-level = 0
package.inventory.opt-level = 3
package.rpc-cuda.opt-level = 3

[workspace]
"#
    )
}
