//! The flags for running a cluster: monitoring, the roles' credentials, and the Lease.

use std::path::PathBuf;

use clap::Args;
use spillway_telemetry::Collector;

use super::values;

#[derive(Args)]
#[command(next_help_heading = "Monitoring")]
pub struct MonitorFlags {
    /// A port on --host for /metrics, /livez and /readyz, which ask for no key there
    #[arg(long, value_name = "PORT")]
    pub metrics_port: Option<u16>,
    /// Where to send traces, by OTLP over gRPC; with no scheme, under TLS [default: OTEL_EXPORTER_OTLP_ENDPOINT, or nowhere]
    #[arg(long, value_name = "URL")]
    pub otlp_endpoint: Option<Collector>,
}

#[derive(Args)]
#[command(next_help_heading = "Credentials between roles (off loopback, a token or TLS is required)")]
pub struct SecurityFlags {
    // It is checked later, as clap would repeat a value that it refuses.
    /// A secret of at least 16 characters that all roles share. The variable keeps it out of `ps`
    #[arg(long, value_name = "TOKEN", allow_hyphen_values = true)]
    pub cluster_token: Option<String>,
    /// This role's certificate, for mutual TLS
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "tls_ca"])]
    pub tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// The authority that signs the other roles' certificates
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_ca: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Standing by on Kubernetes")]
pub struct LeaseFlags {
    /// Serve only while holding this Lease, and stand by while another scheduler does
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub lease: Option<String>,
    /// The Lease's namespace [default: the pod's, or that of the kubeconfig's context]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub lease_namespace: Option<String>,
    /// This scheduler's name in the Lease [default: the host name]
    #[arg(long, value_name = "NAME", value_parser = values::word)]
    pub lease_identity: Option<String>,
    /// How long a standby waits for a leader that has gone silent
    #[arg(long, default_value_t = 15, value_name = "SECONDS", value_parser = clap::value_parser!(u16).range(2..=3600))]
    pub lease_duration: u16,
}

fn object_name(text: &str) -> Result<String, &'static str> {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let label = |part: &str| !part.is_empty() && part.bytes().all(plain) && part.trim_matches('-') == part;
    let fits = text.len() <= 253 && text.split('.').all(label);
    fits.then(|| text.into()).ok_or("give a Kubernetes name: lower-case letters and digits, joined by - or .")
}
