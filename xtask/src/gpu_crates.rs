//! Finds GPU crates in a dependency tree.

use anyhow::{Result, ensure};

/// A crate is for GPUs if its name contains one of these,
const FRAGMENTS: &[&str] = &[
    "cublas", "cuda", "cudnn", "gpu", "nccl", "nvidia", "nvml", "nvrtc", "nvtx", "opencl", "rocm",
    "spirv", "vulkan",
];
/// or has one of these, which also occur inside innocent names, as a whole word.
const WORDS: &[&str] = &["ash", "cust", "hip", "hsa", "metal", "ocl", "tch"];

/// `tree` is the output of `cargo tree --prefix none`: a crate's name starts each line.
pub(crate) fn refuse_any(tree: &str) -> Result<()> {
    let names = tree.lines().filter_map(|line| line.split(' ').next());
    let mut names: Vec<_> = names.collect();
    ensure!(
        names.contains(&"rpc-core"),
        "rpc-core is not in the dependency tree, so the tree proves nothing:\n{tree}"
    );
    names.retain(|name| is_for_gpus(name));
    names.sort_unstable();
    names.dedup();
    ensure!(
        names.is_empty(),
        "depending on rpc-core brings in GPU crates: {}; `cargo tree --invert NAME` shows how",
        names.join(", ")
    );
    Ok(())
}

fn is_for_gpus(name: &str) -> bool {
    FRAGMENTS.iter().any(|fragment| name.contains(fragment))
        || name.split(['-', '_']).any(|word| WORDS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "rpc-core v0.1.0 (file:///home/cuda/tensor-rpc?rev=1#1)\n\
                         hashbrown v0.15.2\nsiphasher v1.0.1\nmatchit v0.8.4 (*)\n";

    #[test]
    fn innocent_names_and_paths_pass() {
        refuse_any(CLEAN).unwrap();
    }

    #[test]
    fn a_gpu_crate_fails_the_check_and_is_named() {
        for name in [
            "cudarc",
            "rpc-cuda",
            "nvml-wrapper",
            "hip-sys",
            "rocm_smi",
            "wgpu",
            "metal",
        ] {
            let error = refuse_any(&format!("{CLEAN}{name} v1.0.0\n")).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }

    #[test]
    fn an_empty_tree_does_not_pass() {
        refuse_any("").unwrap_err();
    }
}
