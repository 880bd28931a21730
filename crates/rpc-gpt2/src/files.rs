//! Reads a model's three files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use memmap2::Mmap;
use rpc_core::convert::TensorFile;
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Files {
    config: PathBuf,
    tokenizer: PathBuf,
    weights: PathBuf,
}

/// What config.json says that the weights do not.
#[derive(Deserialize)]
pub(crate) struct Config {
    pub(crate) n_layer: usize,
    pub(crate) n_head: usize,
    pub(crate) n_positions: usize,
    pub(crate) layer_norm_epsilon: f64,
    pub(crate) eos_token_id: Option<u32>,
    activation_function: String,
}

impl Files {
    /// Asks `locate` for each file by its name.
    pub(crate) fn locate(mut locate: impl FnMut(&str) -> Result<PathBuf>) -> Result<Self> {
        Ok(Self {
            config: locate("config.json")?,
            tokenizer: locate("tokenizer.json")?,
            weights: locate("model.safetensors")?,
        })
    }

    pub(crate) fn in_folder(folder: &Path) -> Result<Self> {
        Self::locate(|name| {
            let path = folder.join(name);
            ensure!(path.is_file(), "{} has no {name}", folder.display());
            Ok(path)
        })
    }

    pub(crate) fn config(&self) -> Result<Config> {
        read(&self.config, |path| {
            let config: Config = serde_json::from_slice(&fs::read(path)?)?;
            let activation = &config.activation_function;
            ensure!(
                activation == "gelu_new",
                "the activation is {activation}, and only gelu_new is built"
            );
            Ok(config)
        })
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        read(&self.tokenizer, |path| {
            tokenizers::from_file(path).map_err(Error::from_boxed)
        })
    }

    /// Mapped, so that each worker reads only its own layers.
    #[allow(unsafe_code)]
    pub(crate) fn weights(&self) -> Result<TensorFile> {
        read(&self.weights, |path| {
            // SAFETY: like any loader that maps, this relies on the file being left alone while it loads.
            let mapping = unsafe { Mmap::map(&File::open(path)?) }?;
            Ok(TensorFile::new(mapping)?)
        })
    }
}

fn read<T>(path: &Path, parse: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    parse(path).with_context(|| format!("cannot read {}", path.display()))
}
