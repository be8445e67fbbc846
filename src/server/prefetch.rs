//! Loading a connection's state all at once.
//!
//! Between two events, that state leaves the processor's caches. Line by line, each miss would wait
//! for the one before it.

use std::ptr;

const CACHE_LINE: usize = 64;
const FIRST_LEVEL: i32 = 0;

/// Only a hint, and only for `value` itself, not for what it points to.
pub fn prefetch<T>(value: &T) {
    let start = ptr::from_ref(value).cast::<u8>();
    for offset in (0..start.addr() % CACHE_LINE + size_of::<T>()).step_by(CACHE_LINE) {
        branches::prefetch_read_data::<_, FIRST_LEVEL>(start.wrapping_add(offset));
    }
}
