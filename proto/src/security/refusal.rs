//! Tells a call that failed for who the caller is, which dialling again will not mend, from one that found nobody.

use std::{error::Error, fmt, io, iter::successors};

use tokio_rustls::rustls;
use tonic::{Code, Status, metadata::MetadataValue};

/// The metadata key under which an UNAUTHENTICATED status names the credential that the caller did not show.
const MISSING: &str = "spillway-missing-credential";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    NoToken,
    WrongToken,
    NoCertificate,
    /// The caller speaks TLS, and the scheduler does not.
    NoTls,
    /// With the alert that the scheduler sent.
    OwnCertificate(String),
    /// With what is wrong with the scheduler's.
    PeerCertificate(String),
    /// Another worker has this one's id.
    DuplicateWorkerId,
}

impl Refusal {
    pub fn reason(&self) -> String {
        self.reason_of("the scheduler")
    }

    /// For a call to another role than the scheduler.
    pub fn reason_of(&self, callee: &str) -> String {
        match self {
            Self::NoToken => format!("{callee} asks for a cluster token, and none was given"),
            Self::WrongToken => format!("the cluster token is not {callee}'s"),
            Self::NoCertificate => format!("{callee} asks for a TLS certificate, and none was given"),
            Self::NoTls => format!("{callee} does not speak TLS"),
            Self::OwnCertificate(alert) => format!("{callee} refuses this role's certificate ({alert})"),
            Self::PeerCertificate(why) => format!("{callee}'s certificate is not trusted ({why})"),
            Self::DuplicateWorkerId => "another worker has registered with this worker's id".into(),
        }
    }

    /// What a guard answers. [`refusal`] reads it back.
    pub(super) fn unauthenticated(&self) -> Status {
        let mut status = Status::unauthenticated(self.reason());
        let missing = match self {
            Self::NoToken => "token",
            Self::NoCertificate => "certificate",
            _ => return status,
        };
        status.metadata_mut().insert(MISSING, MetadataValue::from_static(missing));
        status
    }

    pub fn remedy(&self) -> &'static str {
        match self {
            Self::NoToken | Self::WrongToken => "give every role the same SPILLWAY_CLUSTER_TOKEN",
            Self::NoCertificate | Self::NoTls => "give every role --tls-cert, --tls-key and --tls-ca",
            Self::DuplicateWorkerId => "give each worker a --worker-id of its own, or stop one of the two",
            Self::OwnCertificate(_) => {
                "use a --tls-cert that is in date, allows client authentication and is signed by the scheduler's --tls-ca"
            }
            Self::PeerCertificate(_) => {
                "give the scheduler a --tls-cert that is in date, names the host in --scheduler and is signed by this \
                 role's --tls-ca"
            }
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}; {}", self.reason(), self.remedy())
    }
}

/// Why a call on a [`super::SecureChannel`] was refused, if that is how it failed.
pub fn refusal(status: &Status) -> Option<Refusal> {
    if status.code() == Code::Unauthenticated {
        return Some(match status.metadata().get(MISSING).map(|value| value.as_bytes()) {
            Some(b"token") => Refusal::NoToken,
            Some(b"certificate") => Refusal::NoCertificate,
            _ => Refusal::WrongToken,
        });
    }
    if status.code() == Code::AlreadyExists {
        return Some(Refusal::DuplicateWorkerId);
    }
    let mut causes = successors(status.source(), |&cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())? {
        rustls::Error::AlertReceived(alert) => Some(Refusal::OwnCertificate(format!("{alert:?}"))),
        rustls::Error::InvalidCertificate(why) => Some(Refusal::PeerCertificate(without_time(why))),
        rustls::Error::InvalidMessage(_) => Some(Refusal::NoTls),
        _ => None,
    }
}

/// Leaves out the time of day, which would make every attempt's refusal look new.
fn without_time(why: &rustls::CertificateError) -> String {
    match why {
        rustls::CertificateError::ExpiredContext { .. } => "it has expired".into(),
        rustls::CertificateError::NotValidYetContext { .. } => "it is not valid yet".into(),
        other => other.to_string(),
    }
}
