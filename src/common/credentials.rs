//! Turns the flags into a role's credentials, and keeps a role that has none on loopback.

use std::net::SocketAddr;

use anyhow::{Result, anyhow, ensure};
use spillway_proto::{ClusterToken, Security, TlsFiles};

use crate::args::{Environment, SecurityFlags};

const TOKEN_VARIABLE: &str = "SPILLWAY_CLUSTER_TOKEN";
const REMEDY: &str = "give every role the same SPILLWAY_CLUSTER_TOKEN (`openssl rand -hex 32` makes one), or \
                      --tls-cert, --tls-key and --tls-ca";

pub fn read(flags: &SecurityFlags) -> Result<Security> {
    let token = flags.cluster_token.as_deref().map(str::parse).transpose();
    let tls = match (&flags.tls_cert, &flags.tls_key, &flags.tls_ca) {
        (Some(cert), Some(key), Some(ca)) => Some(TlsFiles::open(cert, key, ca)?),
        _ => None,
    };
    Ok(Security { token: token.map_err(|rule| anyhow!("--cluster-token {rule}"))?, tls })
}

/// The token in `environment`, where a made-up one is put if there is none.
pub fn share_token(environment: &mut Environment) -> Result<String> {
    if let Some((_, given)) = environment.iter().find(|(name, _)| name == TOKEN_VARIABLE) {
        return Ok(given.to_string_lossy().into());
    }
    let token = ClusterToken::generate()?;
    environment.push((TOKEN_VARIABLE.into(), token.clone().into()));
    Ok(token)
}

pub fn with_token(mut environment: Environment, token: &str) -> Environment {
    environment.push((TOKEN_VARIABLE.into(), token.into()));
    environment
}

pub fn for_server(flags: &SecurityFlags, address: SocketAddr) -> Result<Security> {
    let security = read(flags)?;
    ensure!(
        !security.is_open() || address.ip().to_canonical().is_loopback(),
        "anyone who can reach {address} could register as a worker and read prompts; {REMEDY}"
    );
    Ok(security)
}

pub fn for_client(flags: &SecurityFlags, scheduler: &str) -> Result<Security> {
    let security = read(flags)?;
    ensure!(
        !security.is_open() || spillway_proto::is_loopback(scheduler),
        "--scheduler {} is not on loopback, so it needs credentials; {REMEDY}",
        scheduler.trim_start_matches("http://")
    );
    Ok(security)
}

pub fn check_stage(security: &Security, address: SocketAddr) -> Result<()> {
    ensure!(
        !security.is_open() || address.ip().to_canonical().is_loopback(),
        "anyone who can reach {address} could pose as a stage and read activations; {REMEDY}"
    );
    Ok(())
}
