//! Uses rpc-core as a user would: from a crate outside the checkout, by git URL.

use std::env::consts::EXE_SUFFIX;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{checkout, front_page, gpu_crates, target_subfolder};

/// Everything comes from the last commit; changes that are not committed play no part.
pub(crate) fn check(sh: &Shell) -> Result<()> {
    let commit = cmd!(sh, "git rev-parse HEAD").read()?;
    let committed = |path: &str| cmd!(sh, "git show {commit}:{path}").read();
    let source = front_page::source(&committed("README.md")?)?;

    let folder = sh.create_temp_dir()?;
    sh.write_file(folder.path().join("src/main.rs"), source)?;
    sh.write_file(folder.path().join("Cargo.toml"), manifest(&commit))?;
    for path in ["Cargo.lock", "rust-toolchain.toml"] {
        sh.write_file(folder.path().join(path), committed(path)?)?;
    }

    // The crate is new each time, but its compiled dependencies are kept.
    let target = target_subfolder("outside");
    let _folder = sh.push_dir(folder.path());
    cmd!(sh, "cargo build --target-dir {target}").run()?;
    front_page::run(&target.join(format!("debug/front-page{EXE_SUFFIX}")))?;
    gpu_crates::refuse_any(&cmd!(sh, "cargo tree --target all --prefix none").read()?)?;
    println!("The README's program runs from outside the checkout, and needs no GPU crate.");
    Ok(())
}

fn manifest(commit: &str) -> String {
    let url = format!("file://{}", checkout().display());
    format!(
        r#"[package]
name = "front-page"
edition = "2024"

[dependencies]
anyhow = "1"
rpc-core = {{ git = {url:?}, rev = {commit:?} }}
tokio = {{ version = "1", features = ["macros", "rt-multi-thread"] }}

[profile.dev]
debug = false

[workspace]
"#
    )
}
