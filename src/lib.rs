//! A load-shedding proxy for the Kubernetes API.
//!
//! The product is the `kube-levee` program, and its interface is its flags, routes and metrics.
//! This library exports only the program's entry point. Its hidden modules are for this
//! repository's benchmarks and fuzz targets, and change without notice.

mod admin;
mod api;
mod auth;
mod bell;
#[doc(hidden)]
pub mod bench;
mod body;
mod cache;
mod cli;
mod crew;
mod files;
mod limit;
mod mirror;
mod pki;
mod reads;
mod server;
mod upstream;
#[cfg(test)]
mod wakes;

pub use cli::main;
