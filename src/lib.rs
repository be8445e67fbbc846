//! A load-shedding proxy for the Kubernetes API.
//!
//! The product is the `kube-levee` program, and its interface is its flags, routes and metrics.
//! This library exports only the program's entry point. Its hidden modules are for this
//! repository's benchmarks and fuzz targets, and change without notice.

mod admin;
mod api;
mod app;
mod auth;
#[doc(hidden)]
pub mod bench;
mod cache;
mod cli;
mod enroll;
mod estimate;
mod file_follower;
mod gets;
mod http;
mod limit;
mod mirror;
mod reads;
mod relay;
mod retry;
mod rules;
mod server;
#[cfg(test)]
mod testing;
mod tls;
mod traffic;
mod upstream;

pub use cli::main;
