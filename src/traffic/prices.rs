//! What things cost the apiserver, in seconds of its CPU, as measured on kube-apiserver 1.34. Both the
//! predictions and the live figures go by these.

use crate::mirror::cost_of_a_list;

pub const GET: f64 = 2e-3;
pub const WRITE: f64 = 7e-3;
pub const REVIEW: f64 = 4e-3;
const EVENT: f64 = 40e-6;
const EVENT_BYTE: f64 = 12e-9;

/// `bytes` is the size of them all, before any compression.
pub fn of_events(events: f64, bytes: f64) -> f64 {
    events * EVENT + bytes * EVENT_BYTE
}

/// One request for a list, or for a watch that starts with so many bytes of objects.
pub fn of_a_list(is_builtin: bool, bytes: usize) -> f64 {
    cost_of_a_list(is_builtin, bytes).as_secs_f64()
}
