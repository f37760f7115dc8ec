//! TLS to the database, with libpq's meaning of `sslmode`.

use super::url::{Settings, take_file};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, Error, RootCertStore};
use scalebox_protocol::{Trust, crypto_provider, tls_client};
use std::path::Path;
use std::sync::Arc;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

/// As `sslrootcert`, it stands for the roots that this machine trusts.
pub(super) const SYSTEM_ROOTS: &str = "system";
/// The database demands it with `sslnegotiation=direct`.
const APPLICATION_PROTOCOL: &[u8] = b"postgresql";

pub(super) struct Tls {
    /// The second is for a database that turns the first down.
    pub tries: (SslMode, Option<SslMode>),
    pub connector: MakeRustlsConnect,
}

impl Tls {
    pub fn take_from(settings: &mut Settings, is_unix_socket: bool) -> Result<Self, String> {
        let mode = settings.remove("sslmode").unwrap_or_default();
        let tries = match mode.as_str() {
            "disable" => (SslMode::Disable, None),
            "allow" => (SslMode::Disable, Some(SslMode::Require)),
            "prefer" => (SslMode::Prefer, Some(SslMode::Disable)),
            "require" | "verify-ca" | "verify-full" => (SslMode::Require, None),
            _ => return Err("sslmode is one of disable, allow, prefer, require, verify-ca and verify-full".into()),
        };
        let files = [("sslrootcert", "root.crt"), ("sslcert", "postgresql.crt"), ("sslkey", "postgresql.key")];
        let files = files.map(|(name, usual)| take_file(settings, name, &format!(".postgresql/{usual}")));
        let is_plain = mode == "disable" || is_unix_socket;
        let [roots, certificate, key] = if is_plain { Default::default() } else { files };
        if roots.is_none() && mode.starts_with("verify") && !is_plain {
            return Err(format!(
                "sslmode={mode} needs a root certificate: sslrootcert=FILE, or ~/.postgresql/root.crt"
            ));
        }
        if let Some(list) = take_file(settings, "sslcrl", ".postgresql/root.crl").filter(|_| roots.is_some()) {
            return Err(unusable(&list, "revocation lists are not supported"));
        }
        let roots = Roots { roots: roots.as_deref().map(read_roots).transpose()?, checks_name: mode == "verify-full" };
        let is_strict = settings.remove("ssl_min_protocol_version").is_some_and(|least| least.ends_with("1.3"));
        let versions = if is_strict { vec![&TLS13] } else { vec![&TLS13, &TLS12] };
        let builder = tls_client(&versions, roots).map_err(|error| error.to_string())?;
        let mut config = match (certificate, key) {
            (None, _) => builder.with_no_client_auth(),
            (Some(certificate), None) => return Err(unusable(&certificate, "sslkey=FILE must give its key")),
            (Some(certificate), Some(key)) => builder.with_client_cert_resolver(own_identity(&certificate, &key)?),
        };
        config.alpn_protocols = vec![APPLICATION_PROTOCOL.into()];
        let tries = if is_plain { (SslMode::Disable, None) } else { tries };
        Ok(Self { tries, connector: MakeRustlsConnect::new(config) })
    }
}

/// The usual way, `with_client_auth_cert`, refuses a certificate of version 1.
fn own_identity(certificate: &Path, key: &Path) -> Result<Arc<SingleCertAndKey>, String> {
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, error))?;
    let signer = crypto_provider().key_provider.load_private_key(secret).map_err(|error| unusable(key, error))?;
    Ok(Arc::new(CertifiedKey::new(read_certificates(certificate)?, signer).into()))
}

fn unusable(file: &Path, error: impl std::fmt::Display) -> String {
    format!("cannot use {}: {error}", file.display())
}

fn read_roots(file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    if file != Path::new(SYSTEM_ROOTS) {
        return read_certificates(file);
    }
    let roots = rustls_native_certs::load_native_certs().certs;
    if roots.is_empty() {
        Err("sslrootcert=system finds no root certificate on this machine".into())
    } else {
        Ok(roots)
    }
}

fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if certificates.is_empty() => Err(unusable(file, "it holds no certificate")),
        read => read.map_err(|error| unusable(file, error)),
    }
}

/// A root certificate file's content, or the system's roots.
#[derive(Debug)]
struct Roots {
    /// With none, the connection is encrypted and the database's identity is not checked.
    roots: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
}

impl Trust for Roots {
    fn check(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        now: UnixTime,
    ) -> Result<(), Error> {
        let Some(roots) = &self.roots else { return Ok(()) };
        let (parsed, mut anchors) = (ParsedCertificate::try_from(own)?, RootCertStore::empty());
        anchors.add_parsable_certificates(roots.iter().cloned());
        let algorithms = crypto_provider().signature_verification_algorithms.all;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &anchors, intermediates, now, algorithms) {
            // `openssl req -x509` marks a self-signed certificate as an authority's, which rustls refuses for a server
            // once it has checked the dates.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if roots.contains(own) => {}
            verified => verified?,
        }
        if self.checks_name { verify_server_name(&parsed, name) } else { Ok(()) }
    }
}
