//! The project's task runner: `cargo xtask TASK`.

mod checks;
mod cluster;
mod ecosystem;
mod front_page;
mod fuzz;
mod gpu_bundle;
mod gpu_crates;
mod outside;
mod python;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

/// Runs the project's checks and its benchmark.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every test, Python's too, then the loom models
    Test,
    /// Lint and run the tests that need root or an outside program; arguments go to the test binary
    Cluster {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Check formatting, clippy's lints, the documentation and the Python files
    Lint,
    /// Fuzz the parsers, one after the other; it needs cargo-fuzz and a C++ compiler
    Fuzz {
        /// Some of c10d, descriptors, frames, handshake and ring [default: all]
        targets: Vec<String>,
        /// How long each runs
        #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Time tensor-rpc against tonic, tarpc and the bare machine (`bench --help` lists its options)
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Kill, freeze and cut off busy workers at random, and check every call (`chaos --help` lists its options)
    #[command(disable_help_flag = true)]
    Chaos {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run with 128 workers, 100,000 calls, 10 GiB, and for 30 minutes (`load --help` lists its options)
    #[command(disable_help_flag = true)]
    Load {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Time the Python package against PyTorch RPC (`bench-python --help` lists its options)
    #[command(disable_help_flag = true)]
    BenchPython {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Install PyTorch for the tests now, and not when they first need it
    Pytorch,
    /// Run Python with PyTorch and a debug build of the package; arguments go to Python
    #[command(disable_help_flag = true)]
    Python {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run the GPU scenarios on `--driver sim` or `real` (`gpu-matrix --help` lists its options)
    #[command(disable_help_flag = true)]
    GpuMatrix {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Make target/gpu-bundle, which tests and times a GPU host that has no Rust and no network
    GpuBundle,
    /// Run pipeline_gpt2 on the real model
    Gpt2,
    /// Build as on a system without memfd, and check that the example runs over TCP
    Portable,
    /// From the last commit's git URL, build and run the README's first program
    Outside,
    /// From the last commit's git URL, install the command and the Python package, and build rpc-cuda with LTO
    Installs,
}

fn main() -> Result<()> {
    forget_own_package();
    let task = Task::parse();
    let sh = Shell::new()?;
    sh.change_dir(checkout());
    match task {
        Task::Test => checks::test(&sh),
        Task::Cluster { args } => cluster::test(&sh, &args),
        Task::Lint => checks::lint(&sh).and_then(|()| python::lint(&sh)),
        Task::Fuzz { targets, seconds } => fuzz::run(&sh, targets, seconds),
        Task::Bench { args } => {
            Ok(cmd!(sh, "cargo run --release --package rpc-bench -- {args...}").run()?)
        }
        Task::Chaos { args } => stress(&sh, "chaos", &args),
        Task::Load { args } => stress(&sh, "load", &args),
        Task::BenchPython { args } => python::bench(&sh, &args),
        Task::Pytorch => python::with_pytorch(&sh).map(drop),
        Task::Python { args } => python::run(&sh, &args),
        Task::GpuMatrix { args } => {
            Ok(cmd!(sh, "cargo run --package rpc-gpu-matrix -- run {args...}").run()?)
        }
        Task::GpuBundle => gpu_bundle::make(&sh),
        Task::Gpt2 => ecosystem::gpt2(&sh),
        Task::Portable => checks::portable(&sh),
        Task::Outside => outside::check(&sh),
        Task::Installs => outside::check_installs(&sh),
    }
}

fn stress(sh: &Shell, command: &str, args: &[OsString]) -> Result<()> {
    let run = cmd!(sh, "cargo run --release --package rpc-stress");
    Ok(run.args(["--", command]).args(args).run()?)
}

/// `cargo run` describes this package in variables. ring's build script watches them, so passing them on
/// would rebuild it, and all above it, at each change between cargo and this program.
#[allow(unsafe_code)]
fn forget_own_package() {
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            // SAFETY: the program has only this thread yet.
            unsafe { std::env::remove_var(&name) };
        }
    }
}

/// What the checks build: every crate, every conversion, and any features in `XTASK_FEATURES`. With one
/// selection they share their builds.
fn workspace() -> [String; 2] {
    let more = std::env::var("XTASK_FEATURES").unwrap_or_default();
    let features = format!("--features=rpc-core/ndarray,rpc-gpt2/model,{more}");
    ["--workspace".to_owned(), features]
}

fn checkout() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().expect("xtask lies in the checkout")
}

fn target_folder() -> PathBuf {
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    checkout().join(target)
}

fn target_subfolder(name: &str) -> PathBuf {
    target_folder().join(name)
}

/// The variable that keeps workers from making a secret in the user's configuration folder.
fn throwaway_secret() -> (&'static str, String) {
    let random = RandomState::new().hash_one(());
    ("TENSOR_RPC_SECRET", format!("{random:x}"))
}
