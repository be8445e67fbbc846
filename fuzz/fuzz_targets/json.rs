#![no_main]

use kube_levee_fuzz::api::{accept::Encoding, checks};

libfuzzer_sys::fuzz_target!(|input: &[u8]| checks::upstream(Encoding::Json, input));
