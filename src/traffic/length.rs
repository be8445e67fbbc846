//! The size of a response that may be compressed, without inflating it.

use http::HeaderMap;

use crate::api::accept::is_gzip;

/// Lists compress by less than this.
const MAX_RATIO: usize = 200;

/// The length of a body before any compression.
pub enum Length {
    Plain(usize),
    /// A gzip stream ends with its inflated length, so `last` has the last four bytes so far.
    Gzip {
        last: u32,
        sent: usize,
    },
}

impl Length {
    /// That of a response with these headers, before any of its body.
    pub fn of(headers: &HeaderMap) -> Self {
        if is_gzip(headers) { Self::Gzip { last: 0, sent: 0 } } else { Self::Plain(0) }
    }

    pub fn add(&mut self, data: &[u8]) {
        match self {
            Self::Plain(bytes) => *bytes += data.len(),
            Self::Gzip { last, sent } => {
                *sent += data.len();
                for byte in &data[data.len().saturating_sub(4)..] {
                    *last = (*last >> 8) | (u32::from(*byte) << 24);
                }
            }
        }
    }

    pub fn bytes(&self) -> usize {
        match *self {
            Self::Plain(bytes) => bytes,
            // A stream that was cut short ends in noise.
            Self::Gzip { last, sent } if last as usize > sent.saturating_mul(MAX_RATIO) => sent,
            Self::Gzip { last, .. } => last as usize,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read as _;

    use flate2::{Compression, read::GzEncoder};

    use super::*;

    #[test]
    fn a_length_is_the_same_in_gzip_and_in_any_pieces() {
        let plain =
            Vec::from_iter((0..20_000).flat_map(|number: u32| number.to_string().into_bytes()));
        let mut gzip = Vec::new();
        GzEncoder::new(&*plain, Compression::fast()).read_to_end(&mut gzip).unwrap();
        for piece in [1, 3, 5, gzip.len() - 2, usize::MAX] {
            for (mut length, body) in
                [(Length::Plain(0), &plain), (Length::Gzip { last: 0, sent: 0 }, &gzip)]
            {
                body.chunks(piece).chain([&[][..]]).for_each(|data| length.add(data));
                assert_eq!(length.bytes(), plain.len());
            }
        }
        let mut cut_short = Length::Gzip { last: 0, sent: 0 };
        cut_short.add(&[0xff; 1000]);
        assert_eq!(cut_short.bytes(), 1000);
    }
}
