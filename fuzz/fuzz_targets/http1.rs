#![no_main]

use kube_levee_fuzz::api::checks;

libfuzzer_sys::fuzz_target!(|input: &[u8]| checks::http1(input));
