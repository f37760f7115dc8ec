//! What a listening server shows to the network: a certificate of its own making, and the addresses to reach it at.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use scalebox_engine::Store;
use scalebox_protocol::{Home, crypto_provider, fingerprint, replace_file};
use std::net::SocketAddr;
use std::sync::Arc;

const DOCUMENTS: &str = "identity";

pub(crate) struct TlsIdentity {
    pub tls: Arc<rustls::ServerConfig>,
    pub addresses: Vec<String>,
    pub fingerprint: String,
}

impl TlsIdentity {
    /// Every token names the certificate, so it is kept in the store, where a standby and a backup have it too.
    pub fn load(store: &mut dyn Store, home: &Home, address: SocketAddr) -> anyhow::Result<Self> {
        let documents = store.documents(DOCUMENTS)?;
        let find = |name| documents.iter().find(|(key, _)| key == name).map(|(_, pem)| pem.clone());
        let (certificate, key) = find("certificate").zip(find("key")).map_or_else(|| create(store), Ok)?;
        // The copy is for clients that are told to trust it. A full disk must not keep the server from starting.
        if let Err(error) = replace_file(&home.0.join("tls.pem"), &certificate) {
            crate::log(error);
        }
        let certificate = CertificateDer::from_pem_slice(certificate.as_bytes())?;
        let fingerprint = fingerprint(&certificate);
        let mut tls = rustls::ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], PrivateKeyDer::from_pem_slice(key.as_bytes())?)?;
        tls.send_tls13_tickets = 0;
        Ok(Self { tls: Arc::new(tls), addresses: addresses_of(address), fingerprint })
    }
}

/// The addresses at which a listener is reached. For one on every interface, loopback comes last.
pub(crate) fn addresses_of(listener: SocketAddr) -> Vec<String> {
    let mut addresses = vec![listener.ip()];
    if listener.ip().is_unspecified() {
        let interfaces =
            if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter(|interface| !interface.is_link_local());
        addresses =
            interfaces.map(|interface| interface.ip()).filter(|ip| ip.is_ipv4() || listener.is_ipv6()).collect();
        addresses.sort_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()));
    }
    addresses.into_iter().map(|ip| SocketAddr::new(ip, listener.port()).to_string()).collect()
}

fn create(store: &mut dyn Store) -> anyhow::Result<(String, String)> {
    // Agents go by the fingerprint. The names are for HTTPS clients that are told to trust this certificate.
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut names = vec!["scalebox".into(), "localhost".into()];
    names.extend(Some(machine).filter(|name| name.is_ascii()));
    names.extend(if_addrs::get_if_addrs().unwrap_or_default().iter().map(|interface| interface.ip().to_string()));
    let made = rcgen::generate_simple_self_signed(names)?;
    let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    for (name, value) in [("certificate", &certificate), ("key", &key), ("fingerprint", &fingerprint(made.cert.der()))]
    {
        store.put_document(DOCUMENTS, name, Some(value))?;
    }
    store.commit()?;
    Ok((certificate, key))
}
