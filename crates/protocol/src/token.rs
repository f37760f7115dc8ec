//! Join tokens: where a server is, which certificate it has, and a secret to show to it.

use crate::{Trust, tls_client};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use std::sync::Arc;

const TOKEN_PREFIX: &str = "scalebox1";
/// Offered in the TLS handshake. It tells our own clients from browsers, which come to the same port.
pub(crate) const APPLICATION_PROTOCOL: &[u8] = b"scalebox";

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

pub fn random_secret() -> String {
    BASE64_URL_SAFE_NO_PAD.encode(random_bytes::<24>())
}

/// SHA-256 as text: of a certificate, or of a secret, which the server keeps only in this form.
pub fn fingerprint(bytes: &[u8]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// One line: `scalebox1/ADDRESS[,ADDRESS…]/FINGERPRINT/SECRET`.
#[derive(Clone, PartialEq, Eq)]
pub struct JoinToken {
    /// `HOST:PORT`, to be tried in order.
    pub addresses: Vec<String>,
    pub fingerprint: String,
    pub secret: String,
}

impl std::fmt::Display for JoinToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{TOKEN_PREFIX}/{}/{}/{}", self.addresses.join(","), self.fingerprint, self.secret)
    }
}

impl std::str::FromStr for JoinToken {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // `$(cat token.txt)` keeps the file's byte order mark.
        let text = String::from_utf8_lossy(scalebox_model::without_bom(text.as_bytes()));
        match text.trim().split('/').collect::<Vec<_>>()[..] {
            [TOKEN_PREFIX, addresses, fingerprint, secret] => Ok(Self {
                addresses: addresses.split(',').filter(|address| !address.is_empty()).map(Into::into).collect(),
                fingerprint: fingerprint.into(),
                secret: secret.into(),
            }),
            _ => Err("this is not a join token: `scalebox server join-token` prints one".into()),
        }
    }
}

impl JoinToken {
    pub fn client_session(&self) -> Result<rustls::ClientConnection, rustls::Error> {
        let mut config =
            tls_client(&[&rustls::version::TLS13], Pinned(self.fingerprint.clone()))?.with_no_client_auth();
        config.alpn_protocols = vec![APPLICATION_PROTOCOL.into()];
        rustls::ClientConnection::new(Arc::new(config), ServerName::try_from("scalebox").expect("a valid name"))
    }
}

/// Whether a connection failed because the server is not the one that the token names.
pub(crate) fn is_other_server(error: &crate::WireError) -> bool {
    let crate::WireError::Io(error) = error else { return false };
    matches!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(rustls::Error::InvalidCertificate(_)))
}

/// Trusts exactly the certificate with this fingerprint.
#[derive(Debug)]
struct Pinned(String);

impl Trust for Pinned {
    fn check(
        &self,
        own: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: UnixTime,
    ) -> Result<(), rustls::Error> {
        let is_pinned = fingerprint(own) == self.0;
        is_pinned.then_some(()).ok_or(rustls::CertificateError::ApplicationVerificationFailure.into())
    }
}
