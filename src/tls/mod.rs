//! Certificates and their files. Nothing here knows of Kubernetes.

pub mod files;
pub mod pki;
mod serving;

pub use self::serving::{Certificate, Tls};
