//! The group's shared secret: where it comes from, and the proofs made with it.

use std::{
    env, fmt,
    fs::{DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const VARIABLE: &str = "TENSOR_RPC_SECRET";

/// Why the secret could not be had.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum SecretError {
    /// The given text is blank.
    #[error(
        "the secret is empty: set TENSOR_RPC_SECRET to the same long random text on every \
         worker, or unset it to use the secret file"
    )]
    Empty,
    /// The variable is not text.
    #[error("TENSOR_RPC_SECRET is not valid UTF-8: set it to long random text")]
    NotText,
    /// There is nowhere to keep the file.
    #[error("found no folder for the secret file: set HOME, XDG_CONFIG_HOME or TENSOR_RPC_SECRET")]
    NoFolder,
    /// The file is blank.
    #[error("the secret file {path:?} is empty: delete it, and a new one will be made")]
    EmptyFile { path: PathBuf },
    /// Other users have access to the file.
    #[error(
        "other users have access to the secret file {path:?} (mode {mode:03o}): run \
         `chmod 600 {path:?}`, or delete it to have a new secret made"
    )]
    Exposed { path: PathBuf, mode: u32 },
    /// Another user owns the file.
    #[error(
        "the secret file {path:?} belongs to another user (uid {owner}): point XDG_CONFIG_HOME \
         at a folder of your own, or set TENSOR_RPC_SECRET"
    )]
    NotOurs { path: PathBuf, owner: u32 },
    /// The file could not be read or made.
    #[error("cannot use the secret file {path:?}: {cause}. Mend that, or set TENSOR_RPC_SECRET")]
    File { path: PathBuf, cause: io::Error },
}

/// The secret that the members of a group share. `Debug` does not show it.
#[derive(Clone)]
pub struct Secret(Hmac<Sha256>);

impl Secret {
    /// The secret in `TENSOR_RPC_SECRET`, or else in `tensor-rpc/secret` under the user's
    /// configuration folder (`XDG_CONFIG_HOME`, or `~/.config`), which is made on first use.
    pub fn load() -> Result<Secret, SecretError> {
        if let Some(text) = env::var_os(VARIABLE) {
            return Self::new(text.to_str().ok_or(SecretError::NotText)?);
        }
        let folder = env::var_os("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".config")))
            .ok_or(SecretError::NoFolder)?;
        Self::load_in(&folder.join("tensor-rpc"))
    }

    /// The secret in the file `secret` in `folder`, which is made if it is missing.
    pub fn load_in(folder: &Path) -> Result<Secret, SecretError> {
        let path = folder.join("secret");
        let opened = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                publish(folder, &path).and_then(|()| File::open(&path))
            }
            opened => opened,
        };
        let read = opened.and_then(|file| Ok((file.metadata()?, io::read_to_string(file)?)));
        let (metadata, text) = match read {
            Ok(read) => read,
            Err(cause) => return Err(SecretError::File { path, cause }),
        };
        let (owner, mode) = (metadata.uid(), metadata.mode() & 0o777);
        if owner != rustix::process::geteuid().as_raw() {
            return Err(SecretError::NotOurs { path, owner });
        }
        if mode & 0o077 != 0 {
            return Err(SecretError::Exposed { path, mode });
        }
        Self::new(&text).map_err(|_| SecretError::EmptyFile { path })
    }

    /// A secret from text. Space around the text is ignored, and so is a byte order mark.
    pub fn new(text: &str) -> Result<Secret, SecretError> {
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Err(SecretError::Empty),
            text => Ok(Self(
                Hmac::new_from_slice(text.as_bytes()).expect("HMAC takes a key of any length"),
            )),
        }
    }

    /// An HMAC-SHA256 over `purpose` and `parts`. Each is prefixed with its length, so a proof
    /// holds for one purpose and one way of splitting the bytes.
    pub fn prove(&self, purpose: &str, parts: &[&[u8]]) -> [u8; 32] {
        self.mac(purpose, parts).finalize().into_bytes().into()
    }

    /// Whether `proof` is what [`prove`](Self::prove) gives, compared in constant time.
    pub fn verify(&self, purpose: &str, parts: &[&[u8]], proof: &[u8]) -> bool {
        self.mac(purpose, parts).verify_slice(proof).is_ok()
    }

    /// A nonce of which the holders of this secret, and no others, can tell that one of them made it.
    pub fn marked_nonce(&self) -> [u8; 16] {
        self.mark(nonce())
    }

    /// Whether `nonce` is one of this secret's [marked](Self::marked_nonce) ones. It proves nothing.
    pub fn has_marked(&self, nonce: [u8; 16]) -> bool {
        self.mark(nonce) == nonce
    }

    fn mark(&self, mut nonce: [u8; 16]) -> [u8; 16] {
        let (random, mark) = nonce.split_at_mut(13);
        mark.copy_from_slice(&self.prove("mark", &[random])[..3]);
        nonce
    }

    fn mac(&self, purpose: &str, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = self.0.clone();
        for part in [purpose.as_bytes()].iter().chain(parts) {
            mac.update(&(part.len() as u64).to_le_bytes());
            mac.update(part);
        }
        mac
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Makes the file appear whole or not at all. Of several racing processes, the first wins.
fn publish(folder: &Path, path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?; // mode 600
    writeln!(draft, "{}", hex::encode(random::<32>()))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}

/// 128 random bits from the operating system.
pub fn nonce() -> [u8; 16] {
    random()
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system provides randomness");
    bytes
}
