//! Certificate files. They are read for each new connection, so renewed ones need no restart.

use std::{
    fmt::Display,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use tokio_rustls::rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::Resumption,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    version::TLS13,
};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot use {flag} {}: {why}", path.display())]
pub struct TlsError {
    flag: &'static str,
    path: PathBuf,
    why: String,
}

/// A role's certificate and key, and the authorities whose certificates it trusts, all in PEM.
#[derive(Debug, Clone)]
pub struct TlsFiles {
    cert: PemFile,
    key: PemFile,
    ca: PemFile,
    last: Arc<Mutex<Configs>>,
}

#[derive(Debug, Clone)]
pub(super) struct Configs {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
    /// Why the files could not replace these, once that has been logged.
    stale: Option<String>,
}

#[derive(Debug, Clone)]
struct PemFile {
    flag: &'static str,
    path: PathBuf,
}

pub(super) fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

impl TlsFiles {
    pub fn open(cert: &Path, key: &Path, ca: &Path) -> Result<Self, TlsError> {
        let [cert, key, ca] = [("--tls-cert", cert), ("--tls-key", key), ("--tls-ca", ca)]
            .map(|(flag, path)| PemFile { flag, path: path.into() });
        let last = Arc::new(Mutex::new(load(&cert, &key, &ca)?));
        Ok(Self { cert, key, ca, last })
    }

    /// What the files say now. Halfway through a renewal they may not fit together, and then the last set serves.
    pub(super) async fn configs(&self) -> Configs {
        let files = self.clone();
        let loaded = tokio::task::spawn_blocking(move || load(&files.cert, &files.key, &files.ca)).await;
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        match loaded {
            Ok(Ok(configs)) => *last = configs,
            Ok(Err(error)) if last.stale != Some(error.to_string()) => {
                tracing::warn!("{error}; the certificates that were read before stay in use");
                last.stale = Some(error.to_string());
            }
            _ => {}
        }
        last.clone()
    }
}

fn load(cert: &PemFile, key: &PemFile, ca: &PemFile) -> Result<Configs, TlsError> {
    let chain = cert.certificates()?;
    let secret = PrivateKeyDer::from_pem_slice(&key.read()?);
    let secret = secret.map_err(|_| key.fault("it holds no unencrypted private key in PEM form"))?;
    let mut roots = RootCertStore::empty();
    for authority in ca.certificates()? {
        roots.add(authority).map_err(|error| ca.fault(error))?;
    }
    let roots = Arc::new(roots);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build();
    let verifier = verifier.map_err(|error| ca.fault(error))?;
    let unfit = |error| cert.fault(format!("it must be an X.509 v3 certificate for the key in {} ({error})", key.flag));

    let server = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let mut server = server
        .and_then(|server| {
            server.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), secret.clone_key())
        })
        .map_err(unfit)?;
    let client = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let mut client = client
        .and_then(|client| client.with_root_certificates(roots).with_client_auth_cert(chain, secret))
        .map_err(unfit)?;
    (server.alpn_protocols, client.alpn_protocols) = (vec![b"h2".into()], vec![b"h2".into()]);
    // A resumed session would skip the check of a certificate that has since expired or lost its authority.
    (server.send_tls13_tickets, client.resumption) = (0, Resumption::disabled());
    Ok(Configs { client: client.into(), server: server.into(), stale: None })
}

impl PemFile {
    fn fault(&self, why: impl Display) -> TlsError {
        TlsError { flag: self.flag, path: self.path.clone(), why: why.to_string() }
    }

    fn read(&self) -> Result<Vec<u8>, TlsError> {
        let mut bytes = Vec::new();
        let read = File::open(&self.path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
        read.map_err(|error| self.fault(error))?;
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, TlsError> {
        let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.read()?).collect();
        all.ok().filter(|all| !all.is_empty()).ok_or_else(|| self.fault("it holds no certificate in PEM form"))
    }
}
