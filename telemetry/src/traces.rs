//! Sends spans to a collector, by OTLP over gRPC.
//!
//! A span that ends goes into a queue of bounded length, or is dropped if that is full. Threads of their own do the
//! sending, so a collector that is absent or stalls holds up no request.

use std::{
    env, fs, io,
    str::FromStr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_otlp::WithTonicConfig;
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    resource::EnvResourceDetector,
    trace::{IdGenerator, RandomIdGenerator, SdkTracer, SdkTracerProvider, SpanData, SpanExporter},
};
use tokio::runtime::{Builder, Runtime};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Uri};

use crate::Role;

const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last spans may hold up an exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A collector's address. As the OTLP specification says, one with no scheme means TLS unless `INSECURE` is `true`.
#[derive(Debug, Clone)]
pub struct Collector(Uri);

impl FromStr for Collector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let insecure = otlp_variable("INSECURE").is_some_and(|(_, value)| value.eq_ignore_ascii_case("true"));
        let scheme = if insecure { "http" } else { "https" };
        let url = if text.contains("://") { text.to_owned() } else { format!("{scheme}://{text}") };
        let fits = |uri: &Uri| {
            let host = uri.host().is_some_and(|host| !host.is_empty());
            host && matches!(uri.scheme_str(), Some("http" | "https")) && !text.contains('@')
        };
        url.parse().ok().filter(fits).map(Self).ok_or("give the URL of a gRPC receiver, such as http://127.0.0.1:4317")
    }
}

impl Collector {
    /// The one that OpenTelemetry's variables name.
    pub fn from_variables() -> Result<Option<Self>, String> {
        let parse = |(name, url): (String, String)| url.parse().map_err(|fix| format!("{name} cannot be used: {fix}"));
        otlp_variable("ENDPOINT").map(parse).transpose()
    }

    fn channel(&self) -> io::Result<Channel> {
        let mut endpoint = Endpoint::from(self.0.clone()).connect_timeout(EXPORT_TIMEOUT).timeout(EXPORT_TIMEOUT);
        if self.0.scheme_str() == Some("https") {
            endpoint = endpoint.tls_config(tls_config()?).map_err(io::Error::other)?;
        }
        Ok(endpoint.connect_lazy())
    }
}

/// The name and value of the variable for traces, or else of the one for all signals. An empty one counts as unset.
fn otlp_variable(setting: &str) -> Option<(String, String)> {
    ["TRACES_", ""].into_iter().find_map(|signal| {
        let name = format!("OTEL_EXPORTER_OTLP_{signal}{setting}");
        env::var(&name).ok().filter(|value| !value.is_empty()).map(|value| (name, value))
    })
}

fn tls_config() -> io::Result<ClientTlsConfig> {
    let file = |setting| {
        let read = |(name, path)| fs::read(path).map_err(|error| io::Error::other(format!("{name}: {error}")));
        otlp_variable(setting).map(read).transpose()
    };
    let config = match file("CERTIFICATE")? {
        Some(authorities) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authorities)),
        None => {
            let mut trusted = rustls::RootCertStore::empty();
            trusted.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ClientTlsConfig::new().trust_anchors(trusted.roots)
        }
    };
    match (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?) {
        (Some(certificate), Some(key)) => Ok(config.identity(Identity::from_pem(certificate, key))),
        (None, None) => Ok(config),
        _ => Err(io::Error::other("set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY")),
    }
}

/// What describes this process. `OTEL_SERVICE_NAME` overrides `OTEL_RESOURCE_ATTRIBUTES`, and that the defaults.
fn resource(role: Role) -> Resource {
    let named = env::var("OTEL_SERVICE_NAME").ok().filter(|name| !name.is_empty());
    Resource::builder()
        .with_service_name(format!("spillway-{}", role.name()))
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("service.instance.id", RandomIdGenerator::default().new_trace_id().to_string()))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(named.map(|name| KeyValue::new("service.name", name)))
        .build()
}

pub struct Traces {
    provider: SdkTracerProvider,
    /// Carries the connection, which must outlast the role's runtime for the last spans to leave.
    runtime: Runtime,
}

impl Traces {
    pub fn start(role: Role, collector: &Collector) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("traces").enable_all().build()?;
        let channel = runtime.block_on(async { collector.channel() })?;
        let inner = opentelemetry_otlp::SpanExporter::builder().with_tonic().with_channel(channel).build();
        let exporter =
            Exporter { inner: inner.map_err(io::Error::other)?, to: collector.0.clone(), failing: false.into() };
        let provider = SdkTracerProvider::builder().with_resource(resource(role)).with_batch_exporter(exporter).build();
        Ok(Self { provider, runtime })
    }

    pub(crate) fn tracer(&self) -> SdkTracer {
        self.provider.tracer("spillway")
    }

    /// Sends what is still queued.
    pub fn finish(self) {
        let _ = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT);
        self.runtime.shutdown_background();
    }
}

/// Logs when exports begin to fail, and when they work again.
#[derive(Debug)]
struct Exporter {
    inner: opentelemetry_otlp::SpanExporter,
    to: Uri,
    failing: AtomicBool,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.inner.export(batch).await;
        match (&outcome, self.failing.swap(outcome.is_err(), Relaxed)) {
            (Err(error), false) => {
                let hint = if self.to.scheme_str() == Some("https") { ", with TLS (http:// does without)" } else { "" };
                tracing::warn!(
                    "spans are dropped until {} takes OTLP over gRPC, usually port 4317{hint}: {error}",
                    self.to
                );
            }
            (Ok(()), true) => tracing::info!("spans reach {} again", self.to),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
