//! One gzip stream spliced from pieces that were compressed apart.
//!
//! A deflate stream that starts with an empty dictionary and ends on a sync flush can follow any
//! other such stream (RFC 1951), and CRCs can be combined without the data.

use std::io::Write;

use crc32fast::Hasher;
use flate2::{Compression, write::DeflateEncoder};

/// Deflate, no name, no time, unknown system (RFC 1952).
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

/// An empty final block.
const LAST_BLOCK: [u8; 2] = [0x03, 0x00];

/// The length and CRC of some uncompressed bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checksum {
    crc: u32,
    len: u64,
}

impl Checksum {
    pub fn of(plain: &[u8]) -> Self {
        Self { crc: crc32fast::hash(plain), len: plain.len() as u64 }
    }
}

/// Compresses a piece. The apiserver settles for level 1; we compress once for all agents.
pub fn deflate(plain: &[u8]) -> Vec<u8> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(4));
    match encoder.write_all(plain).and_then(|()| encoder.flush()) {
        // Copied, because dropping the encoder appends a final block.
        Ok(()) => encoder.get_ref().clone(),
        Err(_) => stored(plain),
    }
}

fn stored(plain: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    for block in plain.chunks(u16::MAX.into()) {
        let len = block.len() as u16;
        out.extend([&[0][..], &len.to_le_bytes(), &(!len).to_le_bytes(), block].concat());
    }
    out
}

#[derive(Debug)]
pub struct Stream {
    crc: Hasher,
    len: u64,
}

impl Stream {
    /// Starts a stream, and returns its first bytes, which hold `head` uncompressed.
    pub fn start(head: &[u8]) -> (Self, Vec<u8>) {
        let mut stream = Self { crc: Hasher::new(), len: 0 };
        stream.add(Checksum::of(head));
        (stream, [&HEADER[..], &stored(head)].concat())
    }

    /// Accounts for a piece that the caller sends itself.
    pub fn add(&mut self, piece: Checksum) {
        self.crc.combine(&Hasher::new_with_initial_len(piece.crc, piece.len));
        self.len += piece.len;
    }

    /// The last bytes, which hold `tail` uncompressed.
    pub fn finish(mut self, tail: &[u8]) -> Vec<u8> {
        self.add(Checksum::of(tail));
        let (crc, len) = (self.crc.finalize().to_le_bytes(), (self.len as u32).to_le_bytes());
        [&stored(tail)[..], &LAST_BLOCK, &crc, &len].concat()
    }
}
