//! Join tokens, and TLS that trusts exactly the certificate that a token names.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};
use std::sync::Arc;

const TOKEN_PREFIX: &str = "scalebox1";
/// Offered in the TLS handshake. It tells our own clients from browsers, which come to the same port.
pub(crate) const APPLICATION_PROTOCOL: &[u8] = b"scalebox";

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).expect("the kernel gives random bytes");
    bytes
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is small and builds in seconds")]
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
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
        match text.trim_start_matches('\u{feff}').trim().split('/').collect::<Vec<_>>()[..] {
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
        let provider = crypto_provider();
        let algorithms = provider.signature_verification_algorithms;
        let mut config = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Pinned { fingerprint: self.fingerprint.clone(), algorithms }))
            .with_no_client_auth();
        config.alpn_protocols = vec![APPLICATION_PROTOCOL.into()];
        rustls::ClientConnection::new(Arc::new(config), ServerName::try_from("scalebox").expect("a valid name"))
    }
}

/// Whether a connection failed because the server is not the one that the token names.
pub(crate) fn is_other_server(error: &crate::WireError) -> bool {
    let crate::WireError::Io(error) = error else { return false };
    matches!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(rustls::Error::InvalidCertificate(_)))
}

#[derive(Debug)]
struct Pinned {
    fingerprint: String,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if fingerprint(certificate) == self.fingerprint {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(rustls::CertificateError::ApplicationVerificationFailure.into())
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
