//! AES-128-GCM, from whichever library is faster on this processor. The bytes are the same either way.
//!
//! aws-lc has wide AES instructions only with AVX-512, and ring only with AVX2. rustls's own `ring` feature
//! would not do: with two providers compiled in, code in the program that relies on rustls's default one
//! panics.

use std::sync::LazyLock;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, UnboundKey};
use rustls::{
    CipherSuiteCommon, Error, SupportedCipherSuite, Tls13CipherSuite,
    crypto::{
        aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher::{AeadKey, Iv, Nonce},
    },
    quic::{Algorithm, HeaderProtectionKey, PacketKey, Tag},
};

pub(super) fn fastest() -> SupportedCipherSuite {
    let ring_is_faster = cfg_select! {
        target_arch = "x86_64" => is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f"),
        _ => false,
    };
    match ring_is_faster {
        true => SupportedCipherSuite::Tls13(&WITH_RING),
        false => TLS13_AES_128_GCM_SHA256,
    }
}

fn aws_lc() -> &'static Tls13CipherSuite {
    TLS13_AES_128_GCM_SHA256.tls13().expect("it is of TLS 1.3")
}

static WITH_RING: LazyLock<Tls13CipherSuite> = LazyLock::new(|| Tls13CipherSuite {
    common: CipherSuiteCommon { ..aws_lc().common },
    quic: Some(&Ring),
    ..*aws_lc()
});

struct Ring;

impl Algorithm for Ring {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn PacketKey> {
        let key = UnboundKey::new(&AES_128_GCM, key.as_ref()).expect("it has the length asked for");
        Box::new(RingKey(LessSafeKey::new(key), iv))
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn HeaderProtectionKey> {
        let usual = aws_lc().quic.expect("the suite serves QUIC");
        usual.header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        AES_128_GCM.key_len()
    }
}

struct RingKey(LessSafeKey, Iv);

impl RingKey {
    fn nonce(&self, number: u64) -> ring::aead::Nonce {
        ring::aead::Nonce::assume_unique_for_key(Nonce::new(&self.1, number).0)
    }
}

impl PacketKey for RingKey {
    fn encrypt_in_place(&self, number: u64, head: &[u8], text: &mut [u8]) -> Result<Tag, Error> {
        let tag = (self.0).seal_in_place_separate_tag(self.nonce(number), Aad::from(head), text);
        Ok(tag.map_err(|_| Error::EncryptError)?.as_ref().into())
    }

    fn decrypt_in_place<'a>(
        &self,
        number: u64,
        head: &[u8],
        sealed: &'a mut [u8],
    ) -> Result<&'a [u8], Error> {
        let text = (self.0).open_in_place(self.nonce(number), Aad::from(head), sealed);
        Ok(text.map_err(|_| Error::DecryptError)?)
    }

    fn tag_len(&self) -> usize {
        AES_128_GCM.tag_len()
    }

    // These two are those of RFC 9001, section 6.6.
    fn confidentiality_limit(&self) -> u64 {
        1 << 23
    }

    fn integrity_limit(&self) -> u64 {
        1 << 52
    }
}

#[cfg(test)]
mod tests {
    use rustls::{Side, quic::Version};

    use super::*;

    #[test]
    fn each_library_opens_what_the_other_seals_and_nothing_else() {
        const NUMBER: u64 = 0x0102_0304_0506_0708;
        let suites = [aws_lc(), &*WITH_RING].map(|suite| suite.quic_suite().unwrap());
        for (from, to) in [(0, 1), (1, 0)] {
            let keys = |index: usize, side| suites[index].keys(b"a seed", side, Version::V1);
            let (sealing, opening) = (keys(from, Side::Client), keys(to, Side::Server));
            for len in [1, 15, 16, 129, 32 << 10] {
                let text: Vec<_> = (0..len).map(|at| at as u8).collect();
                let mut sealed = text.clone();
                let tag = (sealing.local.packet).encrypt_in_place(NUMBER, b"head", &mut sealed);
                sealed.extend(tag.unwrap().as_ref());
                let open = |number, head: &[u8]| {
                    let (key, mut copy) = (&opening.remote.packet, sealed.clone());
                    let opened = key.decrypt_in_place(number, head, &mut copy);
                    opened.ok().map(<[u8]>::to_vec)
                };
                assert_eq!(open(NUMBER, b"head"), Some(text));
                assert_eq!(
                    (open(NUMBER + 1, b"head"), open(NUMBER, b"tail")),
                    (None, None)
                );
            }
        }
    }
}
