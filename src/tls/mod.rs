//! Certificates and their files. Nothing here knows of Kubernetes.

pub mod files;
pub mod pki;
pub mod relay_link;
mod serving;

pub use self::serving::{Certificate, Tls, plain_server};
