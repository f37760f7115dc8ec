//! What a listening server shows to the network: a certificate of its own making, and the addresses to reach it at.

use anyhow::Context;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use scalebox_protocol::{Home, JoinToken, crypto_provider, fingerprint, private_file, random_secret};
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

pub(crate) struct Identity {
    pub tls: Arc<rustls::ServerConfig>,
    pub address: SocketAddr,
    fingerprint: String,
}

impl Identity {
    /// The certificate is kept, because every token names it.
    pub fn load(home: &Home, address: SocketAddr) -> anyhow::Result<Self> {
        let path = home.0.join("tls.pem");
        if !path.exists() {
            create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        let unreadable = || format!("cannot read {}", path.display());
        let certificate = CertificateDer::from_pem_file(&path).with_context(unreadable)?;
        let key = PrivateKeyDer::from_pem_file(&path).with_context(unreadable)?;
        let fingerprint = fingerprint(&certificate);
        let mut tls = rustls::ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)?;
        tls.send_tls13_tickets = 0;
        Ok(Self { tls: Arc::new(tls), address, fingerprint })
    }

    /// For a server on every interface, it lists them all, with loopback last.
    pub fn new_token(&self) -> JoinToken {
        let mut addresses = vec![self.address.ip()];
        if self.address.ip().is_unspecified() {
            let interfaces =
                if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter(|interface| !interface.is_link_local());
            addresses = interfaces
                .map(|interface| interface.ip())
                .filter(|ip| ip.is_ipv4() || self.address.is_ipv6())
                .collect();
            addresses.sort_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()));
        }
        let addresses = addresses.into_iter().map(|ip| SocketAddr::new(ip, self.address.port()).to_string()).collect();
        JoinToken { addresses, fingerprint: self.fingerprint.clone(), secret: random_secret() }
    }
}

fn create(path: &Path) -> anyhow::Result<()> {
    // Agents go by the fingerprint. The names are for HTTPS clients that are told to trust this certificate.
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut names = vec!["scalebox".into(), "localhost".into()];
    names.extend(Some(machine).filter(|name| name.is_ascii()));
    names.extend(if_addrs::get_if_addrs().unwrap_or_default().iter().map(|interface| interface.ip().to_string()));
    let made = rcgen::generate_simple_self_signed(names)?;
    let draft = path.with_extension("new");
    let mut file = private_file().truncate(true).open(&draft)?;
    write!(file, "{}{}", made.cert.pem(), made.signing_key.serialize_pem())?;
    file.sync_all()?;
    Ok(std::fs::rename(draft, path)?)
}
