//! What one end of a connection asks of the other: the secret, and encryption where it is due.

use std::{env, fmt, fs, io, str::FromStr, sync::OnceLock};

use sha2::{Digest, Sha256};
use tokio::net::TcpStream;

use crate::Secret;

/// Which connections are encrypted. Shared memory never is.
///
/// A connection is plain only if both of its ends allow that. If one has encryption off and the
/// other requires it, the connection is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    /// All that leave the host, or might.
    #[default]
    Auto,
    /// Those within the host too.
    Always,
    /// None, for a network that is trusted. Members still prove the secret.
    Off,
}

impl Encryption {
    const ALL: [Self; 3] = [Self::Auto, Self::Always, Self::Off];

    /// The value of `TENSOR_RPC_ENCRYPTION`, or the default if that is unset or blank.
    pub fn from_env() -> Result<Self, String> {
        let value = env::var_os("TENSOR_RPC_ENCRYPTION").unwrap_or_default();
        match value.to_string_lossy().trim() {
            "" => Ok(Self::default()),
            text => text
                .parse()
                .map_err(|cause| format!("TENSOR_RPC_ENCRYPTION cannot be {text:?}: {cause}")),
        }
    }

    /// What this means for a connection that may pass through other hosts.
    pub fn afar(self) -> Self {
        match self {
            Self::Auto => Self::Always,
            other => other,
        }
    }

    /// What this means for `stream`, judging by its addresses.
    pub fn on(self, stream: &TcpStream) -> Self {
        match (stream.local_addr(), stream.peer_addr()) {
            (Ok(ours), Ok(theirs))
                if theirs.ip() == ours.ip() || theirs.ip().to_canonical().is_loopback() =>
            {
                self
            }
            _ => self.afar(),
        }
    }

    /// Whether two ends encrypt, or `None` if they cannot agree.
    pub(crate) fn agree(self, theirs: Self, same_host: bool) -> Option<bool> {
        let both = [self, theirs].map(|end| if same_host { end } else { end.afar() });
        match (both.contains(&Self::Always), both.contains(&Self::Off)) {
            (true, true) => None,
            (required, _) => Some(required),
        }
    }

    /// Reads what `as u8` gave.
    pub(crate) fn from_byte(byte: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&it| it as u8 == byte)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Always => "always",
            Self::Off => "off",
        }
    }
}

impl fmt::Display for Encryption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Encryption {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |it: &Self| it.name().eq_ignore_ascii_case(text.trim());
        let found = Self::ALL.into_iter().find(named);
        found.ok_or("expected auto, always or off")
    }
}

/// A secret with its [`Encryption`]. A `&Secret` converts to one with the default.
#[derive(Clone, Debug)]
pub struct Trust {
    /// What the other end must prove.
    pub secret: Secret,
    /// When the connection must be encrypted.
    pub encryption: Encryption,
}

impl From<&Secret> for Trust {
    fn from(secret: &Secret) -> Self {
        Self {
            secret: secret.clone(),
            encryption: Encryption::default(),
        }
    }
}

impl From<&Trust> for Trust {
    fn from(trust: &Trust) -> Self {
        trust.clone()
    }
}

/// Tells this host from any other, and differs for each `nonce`.
///
/// Addresses cannot do that: through a forwarded port, both ends see loopback.
pub(crate) fn host_mark(nonce: &[u8]) -> io::Result<[u8; 32]> {
    static HOST: OnceLock<Sha256> = OnceLock::new();
    let host = match HOST.get() {
        Some(host) => host,
        None => identify_host().map(|host| HOST.get_or_init(|| host))?,
    };
    Ok(host.clone().chain_update(nonce).finalize().into())
}

fn identify_host() -> io::Result<Sha256> {
    let boot = match fs::read("/proc/sys/kernel/random/boot_id") {
        // This passes, and a guess would make the process a stranger to its own host for good.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            return Err(error);
        }
        boot => boot.unwrap_or_default(),
    };
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    Ok(
        Sha256::new_with_prefix(rustix::system::uname().nodename().to_bytes_with_nul())
            .chain_update(boot)
            .chain_update(network.as_os_str().as_encoded_bytes()),
    )
}

#[cfg(test)]
mod tests {
    use super::Encryption::*;

    #[test]
    fn a_connection_is_plain_only_if_both_ends_allow_it() {
        for (a, b, on_one_host, across_hosts) in [
            (Auto, Auto, Some(false), Some(true)),
            (Auto, Always, Some(true), Some(true)),
            (Auto, Off, Some(false), None),
            (Always, Always, Some(true), Some(true)),
            (Always, Off, None, None),
            (Off, Off, Some(false), Some(false)),
        ] {
            for (ours, theirs) in [(a, b), (b, a)] {
                assert_eq!(ours.agree(theirs, true), on_one_host, "{a} and {b}");
                assert_eq!(ours.agree(theirs, false), across_hosts, "{a} and {b}");
            }
        }
    }
}
