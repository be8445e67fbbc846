//! One gzip stream spliced from pieces that were compressed apart.
//!
//! A deflate stream that starts with an empty dictionary and ends on a sync flush can follow any
//! other such stream (RFC 1951), and CRCs can be combined without the data.

use std::cell::RefCell;

use bytes::Bytes;
use crc32fast::Hasher;
use flate2::{Compress, Compression, FlushCompress};

/// Deflate, no name, no time, unknown system (RFC 1952).
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

/// An empty final block.
const LAST_BLOCK: [u8; 2] = [0x03, 0x00];

/// The apiserver settles for level 1; we compress once for all agents.
const LEVEL: Compression = Compression::new(4);

/// Some deflate blocks, and the CRC and length of what they hold.
#[derive(Clone, Debug, Default)]
pub struct Piece {
    pub bytes: Bytes,
    crc: u32,
    plain_len: u64,
}

impl Piece {
    /// It stands alone, so it can follow anything.
    pub fn deflated(plain: &[u8]) -> Self {
        thread_local!(static COMPRESSOR: RefCell<Compress> = RefCell::new(Compress::new(LEVEL, false)));
        COMPRESSOR.with_borrow_mut(|compressor| {
            compressor.reset();
            Self::continuing(compressor, plain).unwrap_or_else(|| Self::stored(plain))
        })
    }

    /// It may refer to all that `compressor` was given since its last reset, so it can follow only that.
    pub fn continuing(compressor: &mut Compress, plain: &[u8]) -> Option<Self> {
        // Even bytes that do not compress fit in this, so one call takes them all.
        let mut out = Vec::with_capacity(plain.len() + plain.len() / 8 + 64);
        let before = compressor.total_in();
        compressor.compress_vec(plain, &mut out, FlushCompress::Sync).ok()?;
        let is_whole =
            compressor.total_in() - before == plain.len() as u64 && out.len() < out.capacity();
        is_whole.then(|| Self::of(Bytes::copy_from_slice(&out), plain))
    }

    /// Not compressed. It ends on an empty block, as a sync flush does: only at one of those does Go's
    /// reader hand over what it has read.
    pub fn stored(plain: &[u8]) -> Self {
        let mut out = Vec::with_capacity(plain.len() + 16);
        for block in plain.chunks(u16::MAX.into()).chain([&[][..]]) {
            let len = block.len() as u16;
            [&[0][..], &len.to_le_bytes(), &(!len).to_le_bytes(), block]
                .into_iter()
                .for_each(|part| out.extend_from_slice(part));
        }
        Self::of(out.into(), plain)
    }

    /// For a body that is not in gzip at all.
    pub(super) fn plain(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into_boxed_slice().into(), ..Self::default() }
    }

    pub fn joined<'a>(pieces: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let mut bytes = Vec::with_capacity(pieces.clone().map(|piece| piece.bytes.len()).sum());
        let mut all = Stream::default();
        for piece in pieces {
            bytes.extend_from_slice(&piece.bytes);
            all.count(piece);
        }
        Self { bytes: bytes.into(), crc: all.crc, plain_len: all.plain_len }
    }

    fn of(bytes: Bytes, plain: &[u8]) -> Self {
        Self { bytes, crc: crc32fast::hash(plain), plain_len: plain.len() as u64 }
    }
}

/// What one response needs of its own.
#[derive(Debug, Default)]
pub struct Stream {
    crc: u32,
    plain_len: u64,
    has_begun: bool,
    /// The block of a feed's window that it ends with, if it does.
    pub(super) last_block: Option<u64>,
}

impl Stream {
    /// Returns what to send for it.
    pub fn push(&mut self, piece: &Piece) -> Bytes {
        self.count(piece);
        self.last_block = None;
        match std::mem::replace(&mut self.has_begun, true) {
            true => piece.bytes.clone(),
            false => [&HEADER[..], &piece.bytes].concat().into(),
        }
    }

    /// The last bytes, which hold `tail` uncompressed.
    pub fn finish(mut self, tail: &[u8]) -> Bytes {
        let tail = self.push(&Piece::stored(tail));
        [&tail[..], &LAST_BLOCK, &self.crc.to_le_bytes(), &(self.plain_len as u32).to_le_bytes()]
            .concat()
            .into()
    }

    fn count(&mut self, piece: &Piece) {
        let mut crc = Hasher::new_with_initial(self.crc);
        crc.combine(&Hasher::new_with_initial_len(piece.crc, piece.plain_len));
        self.crc = crc.finalize();
        self.plain_len += piece.plain_len;
    }
}
